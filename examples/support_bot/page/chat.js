// The page keeps nothing. After a refresh it reads the session back, and follows the run that is still going.

const SESSION = "support"; // each user's names are their own, so everyone can use this one
const input = document.querySelector("input");
const status = document.getElementById("status");

function say(role, text) {
  const line = Object.assign(document.createElement("p"), { className: role, textContent: text });
  document.getElementById("chat").append(line);
  return line;
}

function follow(runId) {
  input.disabled = true;
  const events = new EventSource(`agents/runs/${runId}/events`);
  const on = (type, handle) => events.addEventListener(type, (event) => handle(JSON.parse(event.data).payload));
  let reply;
  const write = (text) => {
    reply ??= say("assistant", "");
    reply.textContent = text;
  };
  on("run_start", (start) => say("user", start.input));
  on("token", ({ text }) => write((reply?.textContent ?? "") + text));
  on("reset", () => write(""));
  // Tokens are not stored, and the whole reply replaces those that were seen.
  on("llm_response", (response) => {
    write(response.reply.text);
    reply = null;
  });
  on("state_transition", (move) => {
    status.textContent = move.status === "paused" ? "Waiting for a manager…" : "";
  });
  on("run_end", (end) => {
    events.close();
    status.textContent = end.error ? "Sorry, that did not work." : "";
    input.disabled = false;
    input.focus();
  });
}

document.querySelector("form").addEventListener("submit", async (event) => {
  event.preventDefault();
  const body = JSON.stringify({ agent: "support", input: input.value, session_id: SESSION, stream: true });
  input.value = "";
  const response = await fetch("agents/runs", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body,
  });
  const answer = await response.json();
  if (response.ok) follow(answer.run_id);
  else status.textContent = answer.error.message;
});

const read = async (path) => (await fetch(`agents/${path}`)).json();
const { runs } = await read(`runs?session_id=${SESSION}&limit=1`);
const latest = runs?.[0]?.run_id;
if (latest) {
  const { messages } = await read(`sessions/${SESSION}`);
  for (const message of messages) if (message.run_id !== latest) say(message.role, message.content);
  follow(latest);
} else if (runs) input.disabled = false;
else status.textContent = "Sign in first.";
