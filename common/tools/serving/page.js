// Sends the form as soon as each field has files, and records from the microphone.

const form = document.querySelector("form");
const [statusLine, cards] = ["status", "cards"].map((id) => document.getElementById(id));
let latest = 0;

function say(text, isError = false) {
  statusLine.textContent = text;
  statusLine.className = isError ? "error" : "";
}

async function send(fields) {
  const turn = ++latest;
  cards.replaceChildren();
  say("Working...");
  try {
    const address = new URL(`cards${location.search}`, location.origin + location.pathname);
    const response = await fetch(address, { method: "POST", body: new FormData(fields) });
    const text = await response.text();
    if (turn !== latest) return;
    if (response.ok) {
      cards.innerHTML = text; // the server's template has escaped all of the users' text
      say("");
    } else {
      const isJson = response.headers.get("content-type") === "application/json";
      say(isJson ? JSON.parse(text).detail : text, true);
    }
  } catch {
    if (turn === latest) say("The server does not answer, or has refused the upload.", true);
  }
}

form.addEventListener("change", ({ target }) => {
  const names = [...target.files].map((file) => file.name).join(", ");
  target.parentElement.querySelector(".hint").textContent = names || "Drop files here";
  if (form.checkValidity()) send(form);
});

document.querySelector("[role=search]")?.addEventListener("submit", (event) => {
  event.preventDefault();
  send(event.target);
});

// Browsers record in formats of their own, so the page decodes that and sends a WAV.
async function asWav(blob) {
  const rate = 48000;
  const sound = await new OfflineAudioContext(1, 1, rate).decodeAudioData(await blob.arrayBuffer());
  const samples = sound.getChannelData(0);
  const size = samples.byteLength;
  const monoFloats = [new Uint16Array([3, 1]), new Uint32Array([rate, 4 * rate]), new Uint16Array([4, 32])];
  const header = ["RIFF", new Uint32Array([36 + size]), "WAVEfmt ", new Uint32Array([16]), ...monoFloats];
  return new File([...header, "data", new Uint32Array([size]), samples], "recording.wav");
}

async function record(button, input) {
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
  const recorder = new MediaRecorder(stream);
  const recorded = new Promise((resolve) => (recorder.ondataavailable = resolve));
  recorder.start();
  Object.assign(button, { textContent: "Stop", onclick: () => recorder.stop() });
  const { data } = await recorded;
  stream.getTracks().forEach((track) => track.stop());
  const transfer = new DataTransfer();
  transfer.items.add(await asWav(data));
  input.files = transfer.files;
  input.dispatchEvent(new Event("change", { bubbles: true }));
}

function offerRecording(button) {
  button.textContent = "Record";
  button.hidden = !navigator.mediaDevices; // which only localhost and HTTPS get
  button.onclick = () =>
    record(button, button.parentElement.querySelector("input"))
      .catch((error) => say(`Nothing was recorded: ${error.message}`, true))
      .finally(() => offerRecording(button));
}

form.querySelectorAll("button").forEach(offerRecording);
