// Maps a key event to the name of a shortcut, under any keyboard layout.

const PLACEHOLDER_KEYS = ["Dead", "Process", "Unidentified"];
const KEYS_BY_CODE = { Slash: "?", Equal: "=" };

// A Latin layout uses its own letters. Any other uses the letter that the key has on a US keyboard.
export function getShortcutName({ key, code, shiftKey }) {
  if (/^[a-z0-9?=]$/i.test(key)) return key.toUpperCase();
  const [, type, character] = code.match(/^(Key|Digit)(.)$/) ?? [];
  if (type === "Digit" && !shiftKey) return character; // AZERTY has punctuation on these keys.
  if (/[^\0-\x7f]/.test(key) || PLACEHOLDER_KEYS.includes(key)) return character ?? KEYS_BY_CODE[code] ?? key;
  return code === "Slash" && shiftKey && key === "," ? "?" : key; // Cyrillic layouts.
}

// Whether the focused element needs the key: to activate, to scroll sideways, or to seek in a clip.
export function isHandledByTarget({ key, target }) {
  if (key === "Enter") return target.matches("button, summary, video");
  const isScrollable = target.matches("pre, .table") && target.scrollWidth > target.clientWidth;
  return key.startsWith("Arrow") && (isScrollable || target.matches("video"));
}
