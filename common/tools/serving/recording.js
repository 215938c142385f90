// Recording from the microphone.

// The filters that are made for calls remove the very sounds that a model listens for.
const UNFILTERED = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };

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

async function record(button) {
  const stream = await navigator.mediaDevices.getUserMedia({ audio: UNFILTERED });
  try {
    const recorder = new MediaRecorder(stream);
    const recorded = new Promise((resolve) => (recorder.ondataavailable = resolve));
    recorder.start();
    button.textContent = "Stop";
    button.onclick = (click) => click.detail > 1 || recorder.stop(); // no double click's second
    return (await recorded).data;
  } finally {
    stream.getTracks().forEach((track) => track.stop());
  }
}

export function offerRecording(button, take, fail) {
  button.textContent = "Record";
  button.hidden = !navigator.mediaDevices; // which only localhost and HTTPS get
  button.onclick = (click) => {
    if (click.detail > 1) return;
    button.onclick = null; // while the browser opens the microphone
    record(button)
      .then(asWav)
      .then(take, (error) => fail(`Nothing was recorded: ${error.message}`))
      .finally(() => offerRecording(button, take, fail));
  };
}
