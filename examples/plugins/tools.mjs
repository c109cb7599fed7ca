// A toolset in plain JavaScript. docs/protocol.md describes the lines that it reads and writes.
import { setTimeout as sleep } from "node:timers/promises";

const tools = {
  count_words: {
    description: "Count the words in a text.",
    parameters: { type: "object", properties: { text: { type: "string" } }, required: ["text"] },
    idempotent: true,
    run: ({ text }) => ({ words: text.split(/\s+/).filter(Boolean).length }),
  },
  wait: {
    description: "Wait for some seconds.",
    parameters: { type: "object", properties: { seconds: { type: "number", minimum: 0 } }, required: ["seconds"] },
    idempotent: true,
    run: ({ seconds }, signal) => sleep(seconds * 1000, "Waited.", { signal }),
  },
};

const handlers = {
  "tools.list": () =>
    Object.entries(tools).map(([name, { description, parameters, idempotent }]) => ({
      name,
      description,
      parameters,
      idempotent,
    })),
  "tools.run": async (call, signal) => {
    if (!Object.hasOwn(tools, call.name)) return { status: "error", output: `There is no tool ${call.name}.` };
    return { output: await tools[call.name].run(call.arguments, signal) };
  },
};

const inHand = new Map();
const send = (frame) => process.stdout.write(`${JSON.stringify(frame)}\n`);

async function answer({ id, tag, body }) {
  const controller = new AbortController();
  inHand.set(id, controller);
  try {
    send({ type: "reply", id, value: await handlers[tag](body, controller.signal) });
  } catch (error) {
    // Any code but "tool_error" tells the runtime that the call may have had its effect.
    if (!controller.signal.aborted) console.error(error);
    send({ type: "error", id, code: controller.signal.aborted ? "cancelled" : "exception", message: error.name });
  } finally {
    inHand.delete(id);
  }
}

function receive(frame) {
  if (frame.type === "hello") send({ type: "ready", version: 1, handles: Object.keys(handlers) });
  else if (frame.type === "ask") answer(frame);
  else if (frame.type === "cancel") inHand.get(frame.id)?.abort();
}

// Only "\n" ends a line. Node's readline would also cut at U+2028, which a JSON string may hold.
let start = "";
for await (const chunk of process.stdin.setEncoding("utf8")) {
  const lines = chunk.split("\n");
  lines[0] = start + lines[0];
  start = lines.pop();
  for (const line of lines) receive(JSON.parse(line));
}
process.exit();
