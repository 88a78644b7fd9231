/** Wraps the AI SDK's tools, so that each body waits for its decision. */

import type { Call } from "../../types.js";
import { stepping } from "../patching.js";
import type { Part } from "./messages.js";
import { copyWith, failure, type ToolLoop } from "./tool-loop.js";

type ExecuteOptions = { toolCallId?: string; abortSignal?: AbortSignal };
type Caller = { type: string; bind?: (tools: Tools) => Tool };

export interface Tool {
  execute?: (input: unknown, options?: ExecuteOptions) => unknown;
  experimental_toolCaller?: Caller;
  [key: symbol]: unknown;
}
export type Tools = Record<string, Tool | undefined>;

/** The SDK replaces the body of a tool with this mark, by a search of the other tools' names. */
const TOOL_SEARCH = Symbol.for("vercel.ai.toolSearch");

/**
 * The tools of one request.
 *
 * The SDK tells a streaming tool from a plain one by what `execute` returns at once, so `execute`
 * cannot wait. A call is therefore admitted in a callback that the SDK awaits just before it.
 */
export class WrappedTools {
  /** A view of the application's tools, which follows changes that are made between steps. */
  readonly view: Tools;
  #loop: ToolLoop;
  #admitted: { part: Part; call: Call }[] = [];

  constructor(loop: ToolLoop, tools: Tools) {
    this.#loop = loop;
    const copies = new Map<string, [Tool, Tool]>();
    const get = (_: Tools, name: string | symbol) => {
      const tool = Reflect.get(tools, name);
      if (typeof name !== "string" || typeof tool !== "object" || tool === null) return tool;
      if (copies.get(name)?.[0] !== tool) copies.set(name, [tool, this.#wrap(name, tool)]);
      return copies.get(name)?.[1];
    };
    this.view = new Proxy<Tools>(
      {},
      {
        get,
        set: (_, name, tool) => Reflect.set(tools, name, tool),
        deleteProperty: (_, name) => Reflect.deleteProperty(tools, name),
        has: (_, name) => name in tools,
        ownKeys: () => Reflect.ownKeys(tools),
        getOwnPropertyDescriptor: (target, name) => {
          const own = Object.getOwnPropertyDescriptor(tools, name);
          if (!own) return undefined;
          const value = get(target, name);
          return { value, enumerable: own.enumerable, configurable: true, writable: true };
        },
      },
    );
  }

  /** Stores and judges a call whose body the SDK is about to run. */
  async admit(part: Part, signal: AbortSignal | undefined): Promise<void> {
    const tool = this.view[part.toolName ?? ""];
    if (typeof tool?.execute !== "function" || tool[TOOL_SEARCH]) return;
    const call = await this.#loop.startCall(part, { signal });
    this.#admitted.push({ part, call });
  }

  #wrap(toolName: string, tool: Tool): Tool {
    const { execute: body, experimental_toolCaller: caller } = tool;
    const changes: Tool = {};
    if (typeof body === "function") {
      changes.execute = (input, options) =>
        this.#execute(toolName, input, options, () => body.call(tool, input, options));
    }
    if (caller?.bind) {
      const bind = (tools: Tools) => this.#wrap(toolName, caller.bind?.(tools) as Tool);
      changes.experimental_toolCaller = { ...caller, bind };
    }
    return copyWith(tool, changes);
  }

  #execute(name: string, input: unknown, options: ExecuteOptions | undefined, body: () => unknown) {
    const { toolCallId, abortSignal: signal } = options ?? {};
    const index = this.#admitted.findIndex(
      ({ part }) =>
        part.toolName === name && part.toolCallId === toolCallId && Object.is(part.input, input),
    );
    const [admitted] = index < 0 ? [] : this.#admitted.splice(index, 1);
    if (admitted) return runBody(admitted.call, body, signal);
    // Another tool is calling this one, as in code mode, and takes its last value.
    return this.#loop
      .startCall({ toolName: name, toolCallId, input }, { signal })
      .then((call) => lastValue(runBody(call, body, signal)));
  }
}

function isStream(value: unknown): value is AsyncIterable<unknown> {
  return typeof (value as AsyncIterable<unknown>)?.[Symbol.asyncIterator] === "function";
}

function runBody(call: Call, body: () => unknown, signal: AbortSignal | undefined): unknown {
  if (call.refusal) throw call.refusal;
  const finish = (returned: unknown) =>
    call.run(async () => {
      try {
        return await returned;
      } catch (error) {
        if (signal?.aborted) call.end(failure(error, signal));
        throw error;
      }
    });
  try {
    const returned = call.within(body);
    return isStream(returned) ? follow(call, returned, finish) : finish(returned);
  } catch (error) {
    return finish(Promise.reject(error));
  }
}

/** Passes on a streaming tool's values. The last of them is its result. */
async function* follow(
  call: Call,
  stream: AsyncIterable<unknown>,
  finish: (returned: unknown) => Promise<unknown>,
) {
  try {
    let last: unknown;
    for await (last of stepping(stream, (step) => call.within(step))) yield last;
    await finish(last);
  } catch (error) {
    await finish(Promise.reject(error));
  } finally {
    call.end({ outcome: "cancelled" });
  }
}

async function lastValue(returned: unknown): Promise<unknown> {
  if (!isStream(returned)) return returned;
  let last: unknown;
  for await (const value of returned) last = value;
  return last;
}
