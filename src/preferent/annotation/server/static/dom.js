// DOM helpers. A string only ever becomes a text node, except in `parseServerHtml`.

export const COMPLETION_LETTERS = "ABCDEFGHI";

// The Content Security Policy allows no other way to parse HTML.
const policyRules = { createHTML: (html) => html };
const htmlPolicy = globalThis.trustedTypes?.createPolicy("server-html", policyRules) ?? policyRules;

export const getElement = (id) => document.getElementById(id);

// A child that is `false` is omitted, which allows `condition && child`.
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter((child) => child !== false));
  return element;
}

// `html` must come from the server's message renderer, which escapes all text.
export function parseServerHtml(html) {
  return [...createElement("div", { innerHTML: htmlPolicy.createHTML(html) }).children];
}

export function createCompletions(question) {
  return createElement("div", { className: "completions" }, ...question.completions.flatMap(parseServerHtml));
}
