// One request and its reply, as they passed.

import { h } from "../dom.js";
import { size } from "../format.js";
import { copyButton, problem, waiting } from "../parts.js";

const LONGEST_SHOWN = 200_000;

export function captureDialog(row, { value, error }, onclose) {
  return h(
    "dialog",
    { onclose, "aria-label": `Request ${row.id}`, drawn: (node) => node.dataset.shown || show(node) },
    h(
      "header.title",
      h("h2", `${row.req_path} to ${row.model}`),
      h("button", { onclick: (event) => event.target.closest("dialog").close() }, "Close"),
    ),
    problem(row.error_msg),
    problem(error),
    value
      ? h(
          "div.sides",
          side("Request", value.req_headers, value.req_body),
          side("Reply", value.resp_headers, value.resp_body),
        )
      : row.has_capture && !error && waiting("Reading the capture"),
  );
}

function show(dialog) {
  dialog.dataset.shown = "yes";
  dialog.showModal();
}

const readable = new WeakMap();

function side(title, headers, base64) {
  if (!readable.has(headers)) readable.set(headers, decoded(base64));
  const text = readable.get(headers);
  const listed = Object.entries(headers).map(([name, value]) => `${name}: ${value}`);
  return h(
    "section",
    h("header.title", h("h3", title), copyButton(text)),
    h(
      "pre.log",
      { tabindex: 0 },
      text.slice(0, LONGEST_SHOWN),
      text.length > LONGEST_SHOWN && "\n… Copy gives all of it.",
    ),
    h("details", h("summary", "Headers"), h("pre.command", listed.join("\n"))),
  );
}

function decoded(base64) {
  const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
  let text = `${size(bytes.length)} that are not text`;
  try {
    text = new TextDecoder("utf-8", { fatal: true }).decode(bytes) || "Empty, or too large to keep.";
    return JSON.stringify(JSON.parse(text), null, 2);
  } catch {
    return text;
  }
}
