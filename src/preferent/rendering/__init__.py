"""Renders untrusted messages as HTML, for the annotation page and for reports. `messages.css` styles it."""
