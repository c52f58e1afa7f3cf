// Libraries and data are embedded as base64 gzip, and are decompressed on first use.
const decompressBase64 = (payload) => {
  const text = atob(payload);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
};

const createScriptUrl = async (payload) => URL.createObjectURL(new Blob([await decompressBase64(payload).blob()], { type: "text/javascript" }));

const memoize = (compute) => {
  let result;
  return () => (result ??= compute());
};

const createElement = (tag, properties = {}, ...children) => {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
};
