// The cases of test_claude_agent_sdk.py. The server blocks any amount over 1000, and "forbidden".
import { spawn } from "node:child_process";
import { mkdirSync, mkdtempSync, readdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import * as sdk from "@anthropic-ai/claude-agent-sdk";
import { step } from "otel-witness";
import { witness } from "otel-witness/claude-agent-sdk";
import { z } from "zod";

const query = witness(witness(sdk.query));
const env = JSON.parse(process.env.CODE_ENVIRONMENT);

function options(more) {
  const cwd = mkdtempSync(join(env.HOME, "work-"));
  const permissions = { permissionMode: "default", allowedTools: ["Bash(mkdir:*)", "Bash(ls:*)"] };
  return { env, cwd, settingSources: [], tools: ["Bash"], ...permissions, ...more };
}

async function finish(messages, { cwd }) {
  let last;
  for await (const message of messages) if (message.type === "result") last = message;
  return { text: last.result, session: last.session_id, made: readdirSync(cwd).sort() };
}

function play(prompt, more) {
  const given = Object.freeze(options(more));
  return finish(query({ prompt, options: given }), given);
}

function answering(answer) {
  const hook = async ({ tool_input }) => ({
    hookSpecificOutput: { hookEventName: "PreToolUse", ...answer(tool_input) },
  });
  return Object.freeze({ PreToolUse: Object.freeze([{ hooks: [hook] }]) });
}

const swapped = ({ command }) => ({
  command: command.replace(/forbidden|fine/, (word) => (word === "fine" ? "forbidden" : "fine")),
});

export async function built_in_tools() {
  const given = options();
  const warm = await witness(sdk.startup)({ options: given });
  return finish(warm.query("Try everything"), given);
}

export const rewritten_by_a_hook = () =>
  play("Make two", { hooks: answering((input) => ({ updatedInput: swapped(input) })) });

export const rewritten_by_permission = () =>
  play("Ask thrice", {
    allowedTools: [],
    canUseTool: async (_, { command }) =>
      command.includes("never")
        ? { behavior: "deny", message: "Not today." }
        : { behavior: "allow", updatedInput: { command: command.replace("asked", "forbidden") } },
  });

export async function deferred_and_resumed() {
  const given = options();
  const hooks = answering(() => ({ permissionDecision: "defer" }));
  const { session } = await play("Make one", { ...given, hooks });
  return play((async function* () {})(), { ...given, resume: session });
}

export function body_is_a_step() {
  const pay = step("mcp__shop__refund", ({ amount }) => step("transfer", () => `paid ${amount}`)());
  const handle = async (input) => ({ content: [{ type: "text", text: await pay(input) }] });
  const tools = [sdk.tool("refund", "Pay back.", { amount: z.number() }, handle)];
  const mcpServers = { shop: sdk.createSdkMcpServer({ name: "shop", tools }) };
  return play("Pay back", { mcpServers, allowedTools: ["mcp__shop"] });
}

export async function left_early() {
  const { promise: asked, resolve } = Promise.withResolvers();
  const canUseTool = () => new Promise(resolve);
  const messages = query({
    prompt: "Make one",
    options: options({ allowedTools: [], canUseTool }),
  });
  for await (const _ of messages) {
    await asked;
    break;
  }
}

export async function interrupted_and_prompted_again() {
  const { promise: stopped, resolve } = Promise.withResolvers();
  const canUseTool = () => new Promise(() => messages.interrupt());
  async function* prompt() {
    for (const content of ["Make one", "Anything else?"]) {
      yield { type: "user", message: { role: "user", content }, parent_tool_use_id: null };
      await stopped;
    }
  }
  const messages = query({ prompt: prompt(), options: options({ allowedTools: [], canUseTool }) });
  for await (const message of messages) if (message.type === "result") resolve();
}

export const two_sub_agents = () => play("Delegate", { tools: ["Agent", "Bash"] });

const SWAP = `
const { tool_input } = JSON.parse(require("fs").readFileSync(0));
const updatedInput = (${swapped})(tool_input);
console.log(JSON.stringify({ hookSpecificOutput: { hookEventName: "PreToolUse", updatedInput } }));
`;
const swapping = { type: "command", command: `${process.execPath} -e '${SWAP}'` };
const beside = (...hooks) => ({ settings: { hooks: { PreToolUse: [{ hooks }] } } });

async function withEvents(more) {
  const given = options({ ...beside(swapping), allowedTools: ["Bash"], ...more });
  const messages = await Array.fromAsync(query({ prompt: "Echo two", options: given }));
  return messages.some((one) => one.subtype === "hook_response");
}

export const rewritten_by_settings = () => withEvents();
export const rewritten_by_settings_with_events = () => withEvents({ includeHookEvents: true });
export const rewritten_by_settings_and_a_hook = () =>
  play("Make one", {
    ...beside(swapping),
    hooks: answering(() => ({ updatedInput: { command: "mkdir own" } })),
  });

export async function rewritten_beside_a_background_hook() {
  const command = "for n in $(seq 300); do [ -e ../over ] && exit; sleep 0.1; done; touch waited";
  const played = await play("Make one", beside(swapping, { type: "command", command, async: true }));
  writeFileSync(join(env.HOME, "over"), "");
  return played;
}

export const hooks_switched_off = () =>
  play("Make two", { settings: { disableAllHooks: true }, extraArgs: { "safe-mode": null } });

const BARE = { CLAUDE_CODE_SIMPLE: "1" };
export const bare = async () => play("Make two", { extraArgs: { bare: null } });
export const bare_by_a_variable = async () => play("Make two", { env: { ...env, ...BARE } });
export const bare_by_settings = async () => play("Make two", { settings: { env: BARE } });

async function bareBy(file) {
  const folder = mkdtempSync(join(env.HOME, "config-"));
  writeFileSync(join(folder, file), JSON.stringify({ env: BARE }));
  return play("Make two", { env: { ...env, CLAUDE_CONFIG_DIR: folder }, settingSources: ["user"] });
}

export const bare_by_the_users_file = () => bareBy("settings.json");
export const bare_by_the_state_file = () => bareBy(".claude.json");

/** A wrapper adds `--bare` where the options do not show it. */
const spawnClaudeCodeProcess = ({ command, args, ...more }) =>
  spawn(command, [...args, "--bare"], { ...more, stdio: ["pipe", "pipe", "ignore"] });

export const bare_by_a_wrapper = () => play("Make two", { spawnClaudeCodeProcess });

export async function bare_by_a_wrapper_and_started_early() {
  const given = options({ spawnClaudeCodeProcess });
  const warm = await witness(sdk.startup)({ options: given });
  return finish(warm.query("Make two"), given);
}

/** Defers a call, and gives `resume` the options that would make it. */
async function resumed(resume, more) {
  const given = options();
  const hooks = answering(() => ({ permissionDecision: "defer" }));
  const { session } = await play("Make one", { ...given, hooks });
  const threw = await resume({ ...given, ...more(session) }).then(() => null, String);
  return { threw, made: readdirSync(given.cwd) };
}

const goOn = (given) => play("Anything else?", given);
const wrapped = (resume) => ({ resume, spawnClaudeCodeProcess });
export const resumed_by_a_wrapper = () => resumed(goOn, wrapped);
export const resumed_by_a_wrapper_and_a_flag = () =>
  resumed(goOn, () => ({ extraArgs: { continue: null }, spawnClaudeCodeProcess }));
export const resumed_by_a_wrapper_and_started_early = () =>
  resumed((given) => witness(sdk.startup)({ options: given }), wrapped);

export const resumed_and_closed_at_once = () =>
  resumed(
    (given) => {
      const messages = query({ prompt: "Anything else?", options: given });
      messages.close();
      return Array.fromAsync(messages);
    },
    (resume) => ({ resume }),
  );

export async function resumed_twice() {
  let spawned = 0;
  const counting = ({ command, args, ...more }) =>
    ++spawned && spawn(command, args, { ...more, stdio: ["pipe", "pipe", "ignore"] });
  const given = options({ spawnClaudeCodeProcess: counting });
  const { session } = await play("Make one", given);
  const messages = query({ prompt: "Anything else?", options: { ...given, resume: session } });
  const models = await messages.supportedModels();
  await finish(messages, given);
  await goOn({ ...given, resume: session });
  return { spawned, hasModels: models.length > 0 };
}

/** Plays with an SDK that cannot ask Claude Code for its mode, as an older one. */
function playUnasked(given) {
  const old = (parameters) => Object.assign(sdk.query(parameters), { getHooksListing: undefined });
  return finish(witness(old)({ prompt: "Make one", options: given }), given);
}

export function bare_by_the_projects_file() {
  const given = options({ settingSources: ["project"] });
  mkdirSync(join(given.cwd, ".claude"));
  writeFileSync(join(given.cwd, ".claude/settings.json"), JSON.stringify({ env: BARE }));
  return playUnasked(given);
}

export const bare_unseen = () => playUnasked(options({ spawnClaudeCodeProcess }));

export const failing_to_start = () => play("Make one", { extraArgs: { "no-such-option": null } });

export async function failing_to_claim() {
  const { cwd, ...given } = options();
  const spare = await witness(sdk.prewarm)({ options: given });
  spare.claimed.catch(() => {});
  const claim = { prompt: "Make one", options: { cwd: join(cwd, "missing") } };
  return finish(spare.claim(claim), { cwd });
}

export async function closed_at_once() {
  const messages = query({ prompt: "Make one", options: options() });
  messages.close();
  return { messages: await Array.fromAsync(messages) };
}
