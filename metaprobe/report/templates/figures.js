// Gives each figure a link that saves it as SVG, and a button that copies it as a picture.
for (const figure of document.querySelectorAll("figure")) {
  const image = figure.querySelector("img"), tools = document.createElement("span");
  const make = (tag, properties) => tools.appendChild(Object.assign(document.createElement(tag), properties));
  make("a", {textContent: "Download SVG", href: image.src, download: `${figure.dataset.name ?? "figure"}.svg`});
  const copy = make("button", {textContent: "Copy"});
  copy.onclick = async () => {
    const canvas = new OffscreenCanvas(3 * image.naturalWidth, 3 * image.naturalHeight);
    canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
    try {
      await navigator.clipboard.write([new ClipboardItem({"image/png": canvas.convertToBlob()})]);
      copy.textContent = "Copied";
    } catch {
      copy.textContent = "The browser refused to copy";
    }
  };
  tools.className = "mp-tools";
  figure.querySelector("figcaption").append(tools);
}
