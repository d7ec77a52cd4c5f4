// Finds the place at which a text stops being JSON. Browsers word that differently, and for some faults give no place.

const SPACE = /[ \t\r\n]*/y;
const SCALAR = /true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?/y;
const PIECE_OF_STRING = /[^"\\\x00-\x1f]+|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4}/y;

// The value in a field. If it has none, the caret is put at the fault, and an error names its line.
export function parseField(field, what) {
  const text = field.value.replace(/^\uFEFF/, " ");
  try {
    return JSON.parse(text);
  } catch {
    const {at, wanted} = faultIn(text);
    field.focus();
    field.setSelectionRange(at, at + 1);
    const lines = text.slice(0, at).split("\n");
    const place = `line ${lines.length}, column ${lines.at(-1).length + 1}`;
    throw new Error(`${what} not valid JSON: ${wanted} was expected at ${place}.`);
  }
}

function faultIn(text) {
  let at = 0;

  function skip(pattern) {
    pattern.lastIndex = at;
    if (!pattern.test(text)) return false;
    at = pattern.lastIndex;
    return true;
  }

  function take(sign) {
    skip(SPACE);
    if (text[at] !== sign) return false;
    at += 1;
    return true;
  }

  function need(isThere, wanted) {
    if (!isThere) throw new SyntaxError(wanted);
  }

  function restOfString() {
    while (skip(PIECE_OF_STRING));
    need(text[at] !== "\\", "a valid escape");
    need(skip(/"/y), "a closing quote");
  }

  function member() {
    need(take('"'), "a key in double quotes");
    restOfString();
    need(take(":"), "a colon");
    value();
  }

  function entries(entry, closer) {
    if (take(closer)) return;
    do entry(); while (take(","));
    need(take(closer), `a comma or ${closer}`);
  }

  function value() {
    if (take("{")) entries(member, "}");
    else if (take("[")) entries(value, "]");
    else if (take('"')) restOfString();
    else need(skip(SCALAR), "a value");
  }

  try {
    value();
    skip(SPACE);
    return {at, wanted: "the end"};
  } catch (error) {
    return {at, wanted: error instanceof SyntaxError ? error.message : "less nesting"};
  }
}
