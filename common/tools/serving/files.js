// The files that a person has chosen or dropped, with those in any folders.

const LITTER = /(^|\/)(\.|__MACOSX\/|Thumbs\.db$|desktop\.ini$)/i;

// A copy is taken at once, so that an answer is always of the file as it was given.
async function copyOf(file, path) {
  return new File([await file.arrayBuffer()], path);
}

async function* filesIn(entry, path) {
  if (entry.isFile) {
    yield [await new Promise((resolve, reject) => entry.file(resolve, reject)), path || entry.name];
    return;
  }
  const reader = entry.createReader();
  for (let some; (some = await new Promise((...ends) => reader.readEntries(...ends))).length; ) {
    for (const inner of some) yield* filesIn(inner, path ? `${path}/${inner.name}` : inner.name);
  }
}

async function copies(pairs) {
  const files = [];
  for (const [file, path] of pairs) if (!LITTER.test(path)) files.push(await copyOf(file, path));
  return files;
}

const byPath = (first, second) => (first[1] < second[1] ? -1 : 1);

export function chosenIn(input) {
  const pairs = [...input.files].map((f) => [f, f.webkitRelativePath.replace(/^[^/]*\//, "") || f.name]);
  input.value = ""; // or choosing the same file again would do nothing
  return copies(input.webkitdirectory ? pairs.sort(byPath) : pairs);
}

export async function droppedIn(transfer) {
  const items = [...transfer.items].filter((item) => item.kind === "file");
  const dropped = items.map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  const pairs = [];
  for (const [entry, file] of dropped) {
    if (!entry?.isDirectory) pairs.push([file, file.name]);
    else for await (const pair of filesIn(entry, dropped.length > 1 ? entry.name : "")) pairs.push(pair);
  }
  return copies(pairs.sort(byPath));
}
