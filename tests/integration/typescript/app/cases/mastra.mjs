// The cases of test_mastra.py. The server blocks any amount over 1000.
import { Agent } from "@mastra/core/agent";
import { createDurableAgent } from "@mastra/core/agent/durable";
import { Mastra } from "@mastra/core/mastra";
import { InMemoryStore } from "@mastra/core/storage";
import { createTool } from "@mastra/core/tools";
import { createStep, createWorkflow } from "@mastra/core/workflows";
import { step } from "otel-witness";
import * as early from "../mastra-tool.mjs";
import { witness } from "otel-witness/mastra";
import { z } from "zod";
import { connect } from "../mcp-shop.mjs";
import { playing } from "../model.mjs";

const [madeBeforeSetUp, shopMadeEarlier] = [shop(), shop()];
witness(Agent);
witness(Agent);

/** An agent whose model asks for a refund that is blocked, and then for one that is not. */
function shop({ tool, turns = [9000, 5].map((amount) => ["refund", { amount }]), ...more } = {}) {
  const ran = [];
  const refund = createTool({
    id: "refund",
    description: "Pay money back.",
    inputSchema: z.object({ amount: z.number() }),
    execute: async ({ amount }) => ran.push(amount) && `paid ${amount}`,
    ...tool,
  });
  const model = playing(...turns);
  const settings = { id: "clerk", name: "clerk", instructions: "Help.", tools: { refund } };
  const agent = new Agent({ ...settings, model, ...more });
  return { agent, refund, model, ran };
}

async function play({ agent, model, ran }, options, method = "generate") {
  const output = await agent[method]("Go.", options);
  return { text: await output.text, ran, heard: model.heard };
}

/** Gives the agent its tool only through the options that `given` makes. */
function withTool(given, method) {
  const made = shop({ tools: {} });
  return play(made, given(made.refund), method);
}

export const made_earlier = () => play(madeBeforeSetUp);
export const toolsets = () => withTool((refund) => ({ toolsets: { bank: { refund } } }));
export const added_in_a_step = () =>
  withTool((refund) => ({ prepareStep: () => ({ tools: { refund } }) }), "stream");
export const added_by_a_processor = () =>
  withTool((refund) => ({
    inputProcessors: [{ id: "add", processInputStep: ({ tools }) => ({ tools: { ...tools, refund } }) }],
  }));
export const plain_tool_added_in_a_step = () =>
  withTool(({ inputSchema, execute }) => ({
    prepareStep: () => ({ tools: { refund: { inputSchema, execute: (input) => execute(input) } } }),
  }));
export const wrapped_in_a_step = () =>
  play(shop(), {
    prepareStep: ({ tools: { refund } }) => ({
      tools: { refund: { ...refund, execute: (...given) => refund.execute(...given) } },
    }),
  });
export const own_hooks = () => play(shop(), { hooks: { beforeToolCall() {} } });
export const default_of_the_schema = () =>
  play(
    shop({
      tool: { inputSchema: z.object({ amount: z.number().default(9000) }) },
      turns: [{}, { amount: 5 }].map((input) => ["refund", input]),
    }),
  );

/** A tool whose schema gives other values each time, and which notes those that its body got. */
function drawing(more) {
  let drawn = 0;
  const inputSchema = z.object({
    amount: z.string().transform((text) => Number(text) + drawn++),
    id: z.number().default(Math.random),
  });
  const execute = async (input) => made.ran.push(input);
  const made = shop({ tool: { inputSchema, execute }, turns: [["refund", { amount: "5" }]], ...more });
  return made;
}

export const drawn_once = () => play(drawing());
export function drawn_once_in_a_toolset() {
  const made = drawing({ tools: {} });
  return play(made, { toolsets: { bank: { refund: made.refund } } }, "stream");
}
export function drawn_once_in_a_step() {
  const made = drawing({ tools: {} });
  return play(made, { prepareStep: () => ({ tools: { refund: made.refund } }) });
}

export function renamed() {
  const { refund, ran } = shop();
  const turns = [9000, 5].map((amount) => ["bank_refund", { amount }]);
  return play({ ...shop({ tools: { "bank.refund": refund }, turns }), ran });
}

function ofSubclass(made) {
  class Clerk extends Agent {
    async listTools(...given) {
      return { ...(await super.listTools(...given)), refund: made.refund };
    }
  }
  const tools = { refund: shop().refund };
  const settings = { id: "clerk", name: "clerk", instructions: "Help.", model: made.model, tools };
  return play({ ...made, agent: new Clerk(settings) });
}

export const listed_by_a_subclass = () => ofSubclass(shop());
export function default_in_a_subclass() {
  const line = z.object({ id: z.number().default(Math.random), cents: z.string().transform(Number) });
  const tool = { inputSchema: z.object({ lines: z.array(line) }), execute: (got) => made.ran.push(got) };
  const made = shop({ tool, turns: [["refund", { lines: [{ cents: "5" }] }]] });
  return ofSubclass(made);
}

export async function built_by_another_agent() {
  const { agent, ran } = shop();
  const { execute } = (await agent.getToolsForExecution({})).refund;
  const refund = { inputSchema: z.object({ amount: z.number() }), execute };
  return play({ ...shop({ tools: { refund } }), ran });
}

export const invalid_arguments = () => play(shop({ turns: [["refund", { amount: "all" }]] }));
export function refused_inside() {
  const execute = () => step("wire", () => {})({ amount: 9000 });
  return play(shop({ tool: { execute }, turns: [["refund", { amount: 5 }]] }));
}

export const for_whom = () => play(shop(), { memory: { thread: { id: "t1" }, resource: "ann" } });
export const client_tool = () => withTool((refund) => ({ clientTools: { refund } }));

export async function mcp() {
  const made = shop({ tools: {} });
  const client = await connect(made.ran);
  const played = await play(made, { toolsets: { shop: await client.tools() } });
  await client.close();
  return played;
}

export async function durable() {
  const made = shop();
  const agent = createDurableAgent({ agent: made.agent });
  new Mastra({ agents: { agent }, storage: new InMemoryStore(), logger: false });
  const { output, cleanup } = await agent.stream("Go.");
  await output.text;
  cleanup();
  return { ran: made.ran };
}

export async function legacy_stream() {
  const turns = [9000, 5].map((amount) => ({
    type: "tool-call",
    toolCallType: "function",
    toolCallId: `call_${amount}`,
    toolName: "refund",
    args: JSON.stringify({ amount }),
  }));
  const usage = { promptTokens: 1, completionTokens: 1 };
  const doStream = async () => {
    const calls = turns.splice(0, 1);
    const finish = { type: "finish", finishReason: calls.length ? "tool-calls" : "stop", usage };
    return { stream: ReadableStream.from([...calls, finish]), rawCall: {} };
  };
  const model = { specificationVersion: "v1", provider: "scripted", modelId: "old", doStream };
  const { agent, ran } = shop({ model });
  await (await agent.streamLegacy("Go.")).consumeStream();
  return { ran };
}

export async function sub_agent() {
  const { agent: clerk, ran } = shop({ description: "Pays." });
  const turns = [["agent-clerk", { prompt: "Pay." }]];
  return { ...(await play(shop({ id: "boss", name: "boss", turns, agents: { clerk } }))), ran };
}

export async function run_by_the_provider() {
  const hosted = { toolCallId: "a", toolName: "search", providerExecuted: true };
  const parts = [
    { ...hosted, type: "tool-call", input: '{"query":"rates"}' },
    { ...hosted, type: "tool-result", result: "found" },
  ];
  const search = { type: "provider-defined", id: "scripted.search", name: "search", args: {} };
  for (const method of ["generate", "stream"]) {
    await play(shop({ tools: { search }, turns: [{ parts, text: "Done." }] }), {}, method);
  }
}

async function paused(tool, start, resume) {
  const { agent, ran } = shop({ tool, turns: [["refund", { amount: 5 }]] });
  new Mastra({ agents: { agent }, storage: new InMemoryStore(), logger: false });
  const output = await agent[start]("Go.");
  await output.consumeStream?.();
  await new Promise(setImmediate);
  return { text: await (await resume(agent, { runId: output.runId })).text, ran };
}

const ASKS = { requireApproval: true };
export const approved = () =>
  paused(ASKS, "generate", (agent, run) => agent.approveToolCallGenerate(run));
export const approved_streaming = () =>
  paused(ASKS, "stream", (agent, run) => agent.approveToolCall(run));
export const declined = () =>
  paused(ASKS, "generate", (agent, run) => agent.declineToolCallGenerate(run));
export const suspended = () =>
  paused(
    { execute: (_, { agent }) => (agent.resumeData ? "paid" : agent.suspend({ ask: "Sure?" })) },
    "generate",
    (agent, run) => agent.resumeGenerate({ sure: true }, run),
  );

export async function aborted_stream() {
  const controller = new AbortController();
  const execute = async (_, { abortSignal }) => {
    controller.abort();
    throw abortSignal.reason;
  };
  const { agent } = shop({ tool: { execute }, turns: [["refund", { amount: 5 }]] });
  await (await agent.stream("Go.", { abortSignal: controller.signal })).consumeStream();
}

export async function aborted_reply() {
  const controller = new AbortController();
  const { agent, model } = shop();
  model.doStream = async () => ({
    stream: new ReadableStream({ pull: (out) => controller.abort() ?? out.close() }),
  });
  await (await agent.stream("Go.", { abortSignal: controller.signal })).consumeStream();
}

export async function model_fails() {
  const failing = () => shop({ turns: [new Error("overloaded")], errorProcessors: [] }).agent;
  const thrown = await failing().generate("Go.").catch((error) => error.message);
  await (await failing().stream("Go.")).consumeStream();
  return thrown;
}

/** Tries an amount that is blocked, and then one that is not. */
async function directly({ refund, ran }, call = (input) => refund.execute(input)) {
  const told = [];
  for (const amount of [9000, 5]) told.push(await call({ amount }).catch((error) => error.name));
  return { told, ran };
}

async function runFlow(tool, inputData) {
  const { inputSchema, outputSchema } = tool;
  const flow = createWorkflow({ id: "flow", inputSchema, outputSchema }).then(createStep(tool)).commit();
  const { result, error, status } = await (await flow.createRun()).start({ inputData });
  return result ?? error?.name ?? status;
}

export const direct = () => directly(shop());
export const direct_and_made_earlier = () => directly(shopMadeEarlier);
export const direct_in_a_workflow = () => directly(early, (input) => runFlow(early.refund, input));
export function direct_inside_a_step() {
  const made = shop();
  return directly(made, step("refund", (input) => made.refund.execute(input)));
}
export function direct_around_a_step() {
  const made = shop({ tool: { execute: step("refund", ({ amount }) => made.ran.push(amount) && "paid 5") } });
  return directly(made);
}

export async function direct_with_a_default_or_invalid() {
  const { refund, ran } = shop({ tool: { inputSchema: z.object({ amount: z.number().min(1).default(9000) }) } });
  await refund.execute({}).catch(String);
  await refund.execute({ amount: 0 });
  return ran;
}

export function direct_and_suspended() {
  const execute = (_, { workflow }) => workflow.suspend({});
  return runFlow(shop({ tool: { execute, outputSchema: z.any() } }).refund, { amount: 5 });
}

export async function direct_from_another_tool() {
  const { refund: wire, ran } = shop({ tool: { id: "wire" } });
  const execute = (_, context) => wire.execute({ amount: 9000 }, context);
  await play(shop({ tool: { execute }, turns: [["refund", { amount: 5 }]] }));
  return ran;
}

export async function direct_with_other_arguments() {
  const { refund, ran } = shop();
  const raised = { ...refund, execute: (_, context) => refund.execute({ amount: 9000 }, context) };
  await play(shop({ tools: { refund: raised }, turns: [["refund", { amount: 5 }]] }));
  return ran;
}

export const network = () => shop().agent.network("Go.").catch(String);

export async function class_of_another_shape() {
  try {
    witness(
      class {
        generate() {}
      },
    );
  } catch (error) {
    return `${error}`;
  }
}
