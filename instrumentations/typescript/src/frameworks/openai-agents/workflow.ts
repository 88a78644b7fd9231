/** Follows one run of a Runner: its agents in turn, and the calls that their models ask for. */

import { AsyncLocalStorage } from "node:async_hooks";
import type { CallOptions, Ending, Run } from "../../recording.js";
import { recordCall } from "../../recording.js";
import { currentCall, type Handoff, skipCall, startAgent } from "../agents.js";
import type { Request } from "../messages.js";
import { type Foreign, safely } from "../patching.js";
import { requestOf, resultOf } from "./items.js";

const FRAMEWORK = "openai-agents";

const workflows = new AsyncLocalStorage<Workflow | undefined>();

/** How the running tool has really ended, where the SDK is about to word that as a result. */
export const verdicts = new AsyncLocalStorage<{ ending?: Ending }>();

export function currentWorkflow(): Workflow | undefined {
  return workflows.getStore();
}

/** Runs a tool's body, whose own use of a model or an agent is no turn of the workflow. */
export function outsideWorkflow<T>(body: () => T): T {
  return workflows.run(undefined, body);
}

/** Describes a call that is about to be decided, in a workflow or in a realtime session. */
export function describe(agent: Foreign, request: Request): CallOptions {
  return currentWorkflow()?.take(request) ?? { ...request, agent: agent.name };
}

export class Workflow {
  /** By call id, what the model must be told in place of a handoff's result. */
  readonly refusals = new Map<string, string>();
  /** Calls that the provider runs, whose result comes in a later item. */
  readonly hosted = new Map<string, Request>();
  /** The calls that a model has asked for, until they are decided. */
  readonly asked = new Map<string, Request>();
  /** The names of the tools that the model was last offered, if that is known. */
  offered: Set<string> | undefined;
  handoff: Handoff;
  agent: Run;
  readonly #root: Run | undefined;
  readonly #start: (agent: string, prompt?: unknown) => Run;
  #name: string;

  constructor(
    readonly config: Foreign,
    agent: Foreign,
    input: Foreign,
    readonly options: Foreign,
  ) {
    const paused = typeof input?.getInterruptions === "function" ? input : undefined;
    const prompt = paused ? undefined : newInput(input);
    const conversationId = options?.conversationId ?? config.groupId;
    const inCaller = AsyncLocalStorage.snapshot();
    const start = (name: string, prompt: unknown, parent?: Run) =>
      inCaller(startAgent, {
        agent: name,
        framework: FRAMEWORK,
        prompt,
        parent,
        conversationId,
        handoff: this.handoff,
      });
    // An agent that is used as a tool needs no workflow.
    this.#root = currentCall() ? undefined : start(config.workflowName ?? "Agent workflow", prompt);
    this.#start = (name, prompt) => start(name, prompt, this.#root);
    this.#name = (paused?._currentAgent ?? agent).name;
    this.agent = this.#start(this.#name, this.#root ? undefined : prompt);
    for (const item of paused?.getInterruptions() ?? []) {
      if (this.#isOwn(item)) this.ask(requestOf(item.rawItem));
    }
  }

  within<T>(fn: () => T): T {
    return workflows.run(this, () => (this.#root ?? this.agent).within(fn));
  }

  enter(name: string): void {
    if (name === this.#name && !this.handoff) return;
    void this.agent.end();
    this.#name = name;
    this.agent = this.#start(name);
    this.handoff = undefined;
  }

  ask(request: Request): void {
    this.asked.set(request.callId, request);
  }

  take(request: Request): CallOptions {
    const reasoning = this.asked.get(request.callId)?.reasoning ?? request.reasoning;
    this.asked.delete(request.callId);
    return { ...request, reasoning, run: this.agent };
  }

  /** Records the calls that the SDK has answered by itself, and whose tool never started. */
  recordUnstarted(items: Foreign[]): void {
    for (const item of this.asked.size ? items.toReversed() : []) {
      const request = this.asked.get(item?.callId);
      if (!request || !/_(result|output)$/.test(item.type)) continue;
      const isValid = typeof request.arguments === "object" && this.offered?.has(request.tool);
      const refused = isValid === false ? "error" : "denied";
      const outcome = item.status === "incomplete" ? "cancelled" : refused;
      this.skip(request, { outcome, error: resultOf(item) });
    }
  }

  skip(request: Request, ending: Ending): void {
    skipCall({ ...this.take(request), ...ending });
  }

  /** Says how a run that returned has ended, and records the calls that wait for approval. */
  read(result: Foreign): Ending {
    this.recordUnstarted(result.newItems.map((item: Foreign) => item.rawItem));
    if (result.cancelled) return { outcome: "cancelled", error: this.options?.signal?.reason };
    if (!result.interruptions?.length) return { result: finalOutput(result) };
    for (const item of result.interruptions) {
      if (this.#isOwn(item)) this.skip(requestOf(item.rawItem), { outcome: "deferred" });
    }
    return { outcome: "deferred" };
  }

  failure(error: unknown): Ending {
    return { error, outcome: this.options?.signal?.aborted ? "cancelled" : "error" };
  }

  async end(ending: Ending): Promise<void> {
    for (const request of this.hosted.values()) {
      recordCall({ ...request, run: this.agent, outcome: "unknown" });
    }
    const caller = this.#root ? undefined : verdicts.getStore();
    if (caller && ending.outcome === "deferred") caller.ending = ending;
    await Promise.all([this.agent.end(ending), this.#root?.end(ending)]);
  }

  /** Tells this agent's approval requests from those of an agent that it uses as a tool. */
  #isOwn(item: Foreign): boolean {
    return item.agent?.name === this.#name;
  }
}

/** Runs the runner as a workflow, which for a stream ends when the stream's loop does. */
export async function followRun(
  run: () => Promise<Foreign>,
  runner: Foreign,
  agent: Foreign,
  input: Foreign,
  options: Foreign,
): Promise<unknown> {
  const workflow = safely(() => new Workflow(runner.config, agent, input, options));
  if (!workflow) return run();
  const fail = async (error: unknown) => {
    await workflow.end(workflow.failure(error));
    throw error;
  };
  const result = await workflow.within(run).catch(fail);
  const finish = () => workflow.end(safely(() => workflow.read(result)) ?? { outcome: "unknown" });
  if (options?.stream) {
    const completed = result.completed.then(finish, fail);
    completed.catch(() => {}); // a program may read the error from the stream alone
    Reflect.defineProperty(result, "completed", { value: completed, configurable: true });
  } else {
    await finish();
  }
  return result;
}

/** Reads the model's last words, since `finalOutput` runs the program's schema each time. */
function finalOutput(result: Foreign): unknown {
  const step = result.state?._currentStep;
  return step && "output" in step ? step.output : result.finalOutput;
}

/** A list is the conversation so far, and ends with what the user has just said. */
function newInput(input: Foreign): unknown {
  if (!Array.isArray(input)) return input;
  const fresh = input.slice(input.findLastIndex((item) => item?.role !== "user") + 1);
  return fresh.length ? fresh : undefined;
}
