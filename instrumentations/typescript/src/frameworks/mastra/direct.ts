/** Records the calls of a Mastra tool that no agent makes: a workflow's, a server's or the program's. */

import { OpenCall, SameCall } from "../../calls.js";
import { startCall } from "../../recording.js";
import { currentCall } from "../agents.js";
import { type Foreign, patch, safely } from "../patching.js";
import { type Context, type Execute, runBody, startedFor, validated } from "./tools.js";

/** A tool's constructor assigns this, and later `execute`. Nothing that a tool calls can be hooked. */
const MARKER = Symbol.for("mastra.core.tool.Tool");

/** The copies of `@mastra/core/tools` for which `witness` has been called. */
const switchedOn = new WeakSet<object>();
const ours = new WeakSet<Execute>();
/** The calls that have reached their tool, so that the next one inside them is another call. */
const arrived = new WeakSet<object>();

/** Wraps each tool that is made from now on. Until `hookDirectCalls`, the wrapper only passes a call on. */
export function watchNewTools(core: Foreign): void {
  const methods = core.Tool?.prototype;
  if (!methods || Object.hasOwn(methods, MARKER)) return;
  const field = (value: unknown) => ({
    value,
    writable: true,
    enumerable: true,
    configurable: true,
  });
  function setExecute(this: object, execute: unknown): void {
    Object.defineProperty(this, "execute", field(execute));
    cover(this, core);
  }
  Object.defineProperty(methods, MARKER, {
    configurable: true,
    set(value) {
      Object.defineProperty(this, MARKER, field(value));
      Object.defineProperty(this, "execute", {
        set: setExecute,
        enumerable: true,
        configurable: true,
      });
    },
  });
}

/** Returns whether new tools are wrapped. A workflow's step also wraps one that was made earlier. */
export function hookDirectCalls(core: Foreign): boolean {
  watchNewTools(core);
  switchedOn.add(core.Tool ?? core);
  patch(core.DefaultExecutionEngine?.prototype, "executeTool", (run, engine, step) => {
    const { tool, toolId } = step?.entry ?? {};
    safely(() => cover(tool ?? engine.mastra?.listTools?.()?.[toolId], core));
    return run(step);
  });
  return ours.has(core.createTool?.({ id: "none", description: "", execute() {} }).execute);
}

function cover(tool: Foreign, core: Foreign): void {
  const body: Execute = tool?.execute;
  if (typeof body !== "function" || ours.has(body)) return;
  const validateInput = (input: unknown) =>
    core.validateToolInput(tool.inputSchema, input, tool.id);

  async function record(execute: Execute, given: unknown, context?: Context): Promise<unknown> {
    const outer = callOf(tool);
    const started = outer && startedFor.get(outer);
    if (started && (started.isBuilt || started.input === given)) return execute(given, context);
    const own = context?.workflow ?? context?.agent ?? context;
    const [input, values] = validated({ validateInput }, given, own);
    if (outer) {
      await outer.admit(() => values, true);
      return new SameCall(outer).run(() => execute(input, context));
    }
    const call = await startCall({
      tool: tool.id,
      arguments: values,
      signal: context?.abortSignal,
    });
    arrived.add(call);
    return runBody(call, own, context?.abortSignal, async () => {
      const result = await execute(input, context);
      if (core.isValidationError?.(result)) call.end({ result, outcome: "error" });
      return result;
    });
  }

  function execute(this: unknown, input: unknown, context?: Context): unknown {
    const bound = body.bind(this);
    return switchedOn.has(core.Tool) ? record(bound, input, context) : bound(input, context);
  }
  ours.add(execute);
  Reflect.set(tool, "execute", execute);
}

/** Returns the call that an agent or a `step` has already started for this tool. */
function callOf(tool: Foreign): OpenCall | undefined {
  const call = currentCall();
  if (!(call instanceof OpenCall) || arrived.has(call)) return undefined;
  if (startedFor.get(call)?.id !== tool.id && call.fields.tool !== tool.id) return undefined;
  arrived.add(call);
  return call;
}
