// The files of a prompt or a tool result. They are fetched from this server, with its token.

import { getBlob } from "./api.js";
import { createButton, h } from "./dom.js";
import { escapeInvisible, formatCount } from "./format.js";

const DOWNLOAD_URL_LIFETIME_MS = 60_000;

async function downloadFile(session, file) {
  // An object URL has this page's origin, so its type must not be one that a browser renders.
  const data = [await getBlob("media", { session, id: file.id })];
  const url = URL.createObjectURL(new Blob(data, { type: "application/octet-stream" }));
  const download = file.name || `file.${file.media_type.split("/")[1]}`;
  h("a", { href: url, download }).click();
  setTimeout(() => URL.revokeObjectURL(url), DOWNLOAD_URL_LIFETIME_MS);
}

function renderImage(session, file, name) {
  const image = h("img", { alt: name });
  const showError = () => image.replaceWith(h("span.muted", "The image cannot be displayed."));
  getBlob("media", { session, id: file.id }).then((blob) => {
    image.src = URL.createObjectURL(blob);
    image.addEventListener("load", () => URL.revokeObjectURL(image.src));
    image.addEventListener("error", showError);
  }, showError);
  return image;
}

function renderFile(session, file) {
  const name = escapeInvisible(file.name || file.media_type);
  if (!file.id) return h("span.chip", `${name} · by URL, not loaded`);
  const label = `Download ${name} · ${formatCount(file.size)}B`;
  return h(
    ".file",
    file.media_type.startsWith("image/") && renderImage(session, file, name),
    createButton(".text-button", label, () => downloadFile(session, file)),
  );
}

export const renderFiles = (session, files = []) => files.map((file) => renderFile(session, file));
