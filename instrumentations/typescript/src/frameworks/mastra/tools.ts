/** Wraps Mastra's tools, so that each body waits for its decision. */

import { AsyncLocalStorage } from "node:async_hooks";
import { Copy } from "../../contents.js";
import { thrown } from "../../outcomes.js";
import { startCall } from "../../recording.js";
import type { Call, CallOptions, Ending } from "../../types.js";
import { isSame } from "../../values/json.js";
import { skipCall } from "../agents.js";
import { copyWith, failure } from "../ai-sdk/tool-loop.js";
import type { Agent, MastraRun } from "./run.js";

/** A tool that Mastra has built gets these at the top. One from `createTool` has some in `agent`. */
export interface Context {
  toolCallId?: string;
  abortSignal?: AbortSignal;
  resumeData?: unknown;
  suspend?: (...parameters: unknown[]) => unknown;
  agent?: Context;
  workflow?: Context;
}

export type Execute = (input: unknown, context?: Context) => unknown;

export interface Tool {
  id?: string;
  description?: string;
  parameters?: { jsonSchema?: unknown };
  execute?: Execute;
  validateInput?: (input: unknown) => { data?: unknown; error?: unknown };
}
export type Tools = Record<string, Tool | undefined>;

/** The functions that are ours, or that Mastra has put around ours. */
const covered = new WeakSet<Execute>();
/** The functions that Mastra has built on a wrapped body. */
const builtOnOurs = new WeakSet<Execute>();

/** For each call of an agent, the tool that it is on its way to. A built one runs the schema first. */
export const startedFor = new WeakMap<Call, { id?: string; input: unknown; isBuilt: boolean }>();

/** A call of a built tool, on its way to the wrapped body. */
interface Attempt {
  /** As the model knows the tool. Mastra changes a name that providers would not take. */
  name: string;
  callId: string | undefined;
  hasArrived?: boolean;
  call?: Call;
}
const attempts = new AsyncLocalStorage<Attempt>();

/** Notes which of the `built` tools come from `sources` that are wrapped, and returns them all. */
export function markBuiltOn(built: Tools, sources: Tools): Tools {
  for (const [name, tool] of Object.entries(built)) {
    const source = sources[name]?.execute;
    if (tool?.execute && source && covered.has(source)) builtOnOurs.add(tool.execute);
  }
  return built;
}

export function markCovered(tools: Tools): void {
  for (const tool of Object.values(tools)) if (tool?.execute) covered.add(tool.execute);
}

/** Wraps tools that Mastra has just built. They are changed in place, as it knows them by identity. */
export function wrapBuilt(tools: Tools, agent: Agent, run: MastraRun | undefined): void {
  for (const [name, tool] of Object.entries(tools)) {
    if (!needsWrapping(tool)) continue;
    const around = builtOnOurs.has(tool.execute as Execute) ? follow : wrap;
    tool.execute = around(name, tool, agent, run);
  }
}

/** Returns the tools, with wrapped copies of those that the application has just given. */
export function wrapAdded(
  tools: Tools,
  agent: Agent | undefined,
  run: MastraRun | undefined,
): Tools {
  if (!Object.values(tools).some(needsWrapping)) return tools;
  const entries = Object.entries(tools).map(([name, tool]) => [
    name,
    needsWrapping(tool) ? copyWith(tool, { execute: wrap(name, tool, agent, run) }) : tool,
  ]);
  return Object.fromEntries(entries);
}

function needsWrapping(tool: Tool | undefined): tool is Tool {
  return typeof tool?.execute === "function" && !covered.has(tool.execute);
}

function describe(
  { name, callId }: Attempt,
  input: unknown,
  agent: Agent | undefined,
  run: MastraRun | undefined,
): CallOptions {
  const part = { toolName: name, toolCallId: callId, input };
  return run?.describe(part) ?? { tool: name, arguments: input, callId, agent: agent?.name };
}

/** Follows a built tool to its wrapped body, and records a call that Mastra stops on the way. */
function follow(name: string, tool: Tool, agent: Agent | undefined, run: MastraRun | undefined) {
  const built = (tool.execute as Execute).bind(tool);
  const execute: Execute = async (input, context) => {
    const outer = attempts.getStore();
    if (outer && !outer.hasArrived) return built(input, context); // a built tool was built again
    const attempt: Attempt = { name, callId: context?.toolCallId };
    const noteStopped = (ending: Ending) => {
      if (!attempt.hasArrived) skipCall({ ...describe(attempt, input, agent, run), ...ending });
    };
    try {
      const result = await attempts.run(attempt, built, input, context);
      noteStopped({ result, outcome: "error" });
      return result;
    } catch (error) {
      noteStopped(thrown(error));
      throw attempt.call?.refusal ?? error;
    }
  };
  covered.add(execute);
  return execute;
}

function wrap(name: string, tool: Tool, agent: Agent | undefined, run: MastraRun | undefined) {
  const body = (tool.execute as Execute).bind(tool);
  const execute: Execute = async (given, context) => {
    const [own, outer] = [context?.agent ?? context, attempts.getStore()];
    const attempt: Attempt = outer && !outer.hasArrived ? outer : { name, callId: own?.toolCallId };
    attempt.hasArrived = true;
    const [input, values] = validated(tool, given, own);
    const signal = context?.abortSignal;
    const call = await startCall({ ...describe(attempt, values, agent, run), signal });
    attempt.call = call;
    startedFor.set(call, { id: tool.id, input, isBuilt: Boolean(tool.validateInput) });
    return runBody(call, own, signal, () => body(input, context));
  };
  covered.add(execute);
  return execute;
}

/** Runs a body inside its call, which is `deferred` if the body suspends through `own`. */
export function runBody(
  call: Call,
  own: Context | undefined,
  signal: AbortSignal | undefined,
  body: () => unknown,
): Promise<unknown> {
  const suspend = own?.suspend;
  let suspended = false;
  if (own && suspend) {
    own.suspend = (...parameters) => {
      suspended = true;
      return suspend(...parameters);
    };
  }
  return call.run(async () => {
    try {
      return await body();
    } catch (error) {
      if (signal?.aborted) call.end(failure(error, signal));
      throw error;
    } finally {
      if (suspended) call.end({ outcome: "deferred" });
    }
  });
}

/**
 * Returns the input for a tool that has yet to run its schema, and the values that its body will get.
 *
 * The defaults are written into the input, or else a random one would be drawn again.
 */
export function validated(
  tool: Tool,
  input: unknown,
  context: Context | undefined,
): [unknown, unknown] {
  if (context?.resumeData != null) return [input, input]; // Mastra does not validate a resumed call
  try {
    const checked = tool.validateInput?.(input);
    if (!checked || checked.error) return [input, input];
    const filled = withDefaults(input, checked.data);
    const again = tool.validateInput?.(filled)?.data;
    return [
      isSame(Copy.of(again)?.tree, Copy.of(checked.data)?.tree) ? filled : input,
      checked.data,
    ];
  } catch {
    return [input, input];
  }
}

/** Returns `input` with those members of `parsed` that it lacks, at any depth. */
function withDefaults(input: unknown, parsed: unknown): unknown {
  if (input == null) return parsed === undefined ? input : parsed;
  if (Array.isArray(input) && Array.isArray(parsed)) {
    return input.map((item, index) => withDefaults(item, parsed[index]));
  }
  if (!isPlain(input) || !isPlain(parsed)) return input;
  const filled = Object.keys(parsed).map((key) => [key, withDefaults(input[key], parsed[key])]);
  return { ...input, ...Object.fromEntries(filled) };
}

function isPlain(value: unknown): value is Record<string, unknown> {
  return value != null && Object.getPrototypeOf(value) === Object.prototype;
}
