// Sends the files as soon as each field has some, and shows the answers as they come.

import { chosenIn, droppedIn } from "./files.js";
import { offerRecording } from "./recording.js";

const ids = ["inputs", "status", "progress", "downloads", "cards"];
const [form, statusLine, progress, downloads, cards] = ids.map((id) => document.getElementById(id));
const fields = [...form.querySelectorAll(".field")];
const maxBytes = Number(document.body.dataset.maxBytes);
const FILES_IN_A_REQUEST = 32;

const chosen = {}; // a field's name -> its files
const states = new WeakMap(); // a section -> its `source`, `options` and the server's `lines`
let work = new AbortController();

function say(text, isError = false) {
  statusLine.textContent = text;
  statusLine.className = isError ? "error" : "";
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// Forget the answers, and stop the work for them: an answer never outlives its input.
function clear() {
  work.abort();
  work = new AbortController();
  cards.replaceChildren();
  progress.hidden = true;
  offerTables();
  say("");
}

// Yield the server's JSON lines for some files or texts.
async function* ask(sources, options, signal) {
  const body = new FormData(form);
  for (const field of fields) body.delete(field.dataset.name);
  for (const source of sources) body.append(source instanceof File ? "file" : "text", source);
  for (const file of chosen.target ?? []) body.append("target", file);
  for (const name in options) body.set(name, options[name]);
  const address = new URL("cards", location.origin + location.pathname);
  let response;
  while ((response = await fetch(address, { method: "POST", body, signal })).status === 503) {
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
  if (!response.ok) throw new Error(`The server has refused that (error ${response.status}).`);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let chunk, rest = ""; !(chunk = await reader.read()).done; ) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines.map((text) => JSON.parse(text))) {
      if (line.error) throw new Error(line.error);
      yield line;
    }
  }
}

function show(section, line) {
  states.get(section).lines.push(line);
  section.insertAdjacentHTML("beforeend", line.html); // the server has escaped all of the users' text
}

// Group the sections into requests that the server takes. A file that is too large fails alone.
function requestsFor(sections) {
  const room = 0.98 * maxBytes - (chosen.target ?? []).reduce((sum, file) => sum + file.size, 0);
  const requests = [];
  let bytes = Infinity;
  for (const section of sections) {
    const { name, size = 0 } = states.get(section).source;
    if (size > room) {
      const textContent = `${name} is too large. This page takes ${maxBytes / 1e6} MB at a time.`;
      section.append(Object.assign(document.createElement("p"), { className: "error", textContent }));
      show(section, { html: "", answers: 0, failures: 1, tables: [] });
      continue;
    }
    if (bytes + size > room || requests.at(-1).length === FILES_IN_A_REQUEST) {
      requests.push([]);
      bytes = 0;
    }
    requests.at(-1).push(section);
    bytes += size;
  }
  return requests;
}

async function answer(sections, options = {}) {
  const { signal } = work;
  for (const section of sections) {
    section.replaceChildren();
    Object.assign(states.get(section), { options, lines: [] });
  }
  const requests = requestsFor(sections);
  Object.assign(progress, { hidden: false, value: 0, max: requests.flat().length || 1 });
  say("Working...");
  try {
    for (const request of requests) {
      const sources = request.map((section) => states.get(section).source);
      for await (const line of ask(sources, options, signal)) {
        if (signal.aborted) return;
        if ("total" in line) progress.max += line.total - request.length; // a zip holds several
        else show(request[line.upload], line), progress.value++;
      }
    }
    summarise();
  } catch (error) {
    if (signal.aborted) return;
    say(error instanceof TypeError ? "The server does not answer." : error.message, true);
  }
  progress.hidden = true;
  offerTables();
}

const allLines = () => [...cards.children].flatMap((section) => states.get(section).lines);

function summarise() {
  const total = (key) => allLines().reduce((sum, line) => sum + line[key], 0);
  const headlines = cards.querySelectorAll("h2");
  const only = total("answers") === 1 ? `: ${headlines[0].textContent}` : "";
  const failed = total("failures") ? `, and ${counted(total("failures"), "problem")}` : "";
  say(`${counted(total("answers"), "answer")}${only}${failed}`);
}

function offerTables() {
  const tables = new Map(); // a header -> its file's name and parts
  for (const [name, header, text] of allLines().flatMap((line) => line.tables)) {
    if (!tables.has(header)) tables.set(header, { name, parts: [header] });
    tables.get(header).parts.push(text.slice(header.length));
  }
  for (const link of downloads.children) URL.revokeObjectURL(link.href);
  downloads.replaceChildren();
  for (const { name, parts } of tables.values()) {
    const href = URL.createObjectURL(new Blob(parts, { type: "text/csv" }));
    const link = { href, download: name, textContent: `Download ${name}` };
    downloads.append(Object.assign(document.createElement("a"), link));
  }
}

function answerAnew(sources) {
  clear();
  for (const source of sources) {
    states.set(cards.appendChild(document.createElement("section")), { source, lines: [] });
  }
  answer([...cards.children]);
}

function answerIfReady() {
  const missing = fields.find((field) => !chosen[field.dataset.name]?.length);
  if (!missing) return answerAnew(chosen.file);
  clear();
  say(`Still needed: ${missing.querySelector("strong").textContent.toLowerCase()}.`);
}

async function take(field, found) {
  clear();
  const { signal } = work;
  let files = [];
  try {
    files = await found;
  } catch {
    say("A file cannot be read. Is it still there?", true);
  }
  if (signal.aborted) return;
  chosen[field.dataset.name] = files;
  const names = files.length > 3 ? counted(files.length, "file") : files.map((f) => f.name).join(", ");
  field.querySelector(".hint").textContent = names || "Drop files here, or click to choose";
  if (files.length || !statusLine.textContent) answerIfReady();
}

async function explain(button) {
  const { signal } = work;
  const { source, options } = states.get(button.closest("section"));
  Object.assign(button, { disabled: true, textContent: "Working..." });
  try {
    const only = button.dataset.explain;
    for await (const line of ask([source], { ...options, explain: true, only }, signal)) {
      if (line.html?.trim()) button.closest("article").outerHTML = line.html;
    }
    if (!signal.aborted) say(`The card of ${only} now shows what decided.`);
  } catch {
    Object.assign(button, { disabled: false, textContent: "That has failed. Try again" });
  }
}

for (const field of fields) {
  field.addEventListener("change", ({ target }) => take(field, chosenIn(target)));
  field.querySelector(".folder").onclick = () => field.querySelector("[webkitdirectory]").click();
  const button = field.querySelector(".record");
  if (button) offerRecording(button, (file) => take(field, [file]), (text) => say(text, true));
}

form.addEventListener("change", ({ target }) => target.type !== "file" && answerIfReady());
form.addEventListener("submit", (event) => event.preventDefault());

document.querySelector("[role=search]")?.addEventListener("submit", (event) => {
  event.preventDefault();
  const text = event.target.elements.text.value.trim();
  if (text) answerAnew([text]);
});

// A drop beside a box goes to the first that is empty, and never makes the browser leave the page.
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  event.preventDefault();
  if (!event.dataTransfer.files.length) return;
  const empty = fields.find((field) => !chosen[field.dataset.name]?.length);
  take(event.target.closest?.(".field") ?? empty ?? fields[0], droppedIn(event.dataTransfer));
});

cards.addEventListener("click", ({ target }) => {
  if (target.matches("[data-explain]")) explain(target);
  if (target.matches("[data-force]")) answer([target.closest("section")], { force: true });
  const sound = target.closest(".event")?.querySelector("audio");
  if (!sound) return;
  for (const other of cards.querySelectorAll("audio")) other.pause();
  sound.currentTime = 0;
  sound.play();
});
