// The client of the server's API. The API key is kept for as long as the tab is open.

const key = () => sessionStorage.getItem("key");

export function useKey(value) {
  sessionStorage.setItem("key", value);
}

export async function call(method, path, fields) {
  const body = fields && new FormData();
  for (const [name, value] of Object.entries(fields ?? {})) body.append(name, value);
  const headers = key() ? { Authorization: `Bearer ${key()}` } : {};
  const response = await fetch(`v1/${path}`, { method, body, headers }).catch(() => {
    throw new Error("The server does not answer. Check that it is running, and the file's size.");
  });
  const json = await response.json().catch(() => ({}));
  if (response.ok) return json;
  const message = json.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

// Open the live WebSocket, and return a function that sends to it once it is open.
export function openStream(rate, punctuate, onMessage) {
  const address = new URL(`v1/audio/stream?rate=${rate}&punctuate=${punctuate}`, location.href.replace(/^http/, "ws"));
  const hex = [...(key() ?? "")].map((char) => char.charCodeAt(0).toString(16)).join("");
  const socket = new WebSocket(address, hex ? ["sonant", `key.${hex}`] : ["sonant"]);
  const opened = new Promise((resolve) => socket.addEventListener("open", resolve));
  socket.addEventListener("message", (event) => onMessage(JSON.parse(event.data)));
  socket.addEventListener("close", ({ code }) => {
    const message = "Live text has stopped, as the server is busy or gone. The recording goes on.";
    if (code !== 1000 && code !== 1008) onMessage({ type: "error", error: { message } });
  });
  return (chunk) => opened.then(() => socket.readyState === WebSocket.OPEN && socket.send(chunk));
}
