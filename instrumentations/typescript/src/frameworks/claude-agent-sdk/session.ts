/**
 * Follows one Claude Code process through its hooks and its stream of messages.
 *
 * Hooks give the starts, and the ends of what ran. Only the messages give the model's replies,
 * which call started a sub-agent, and the end of a call or a run that was denied, put off or stopped.
 */

import { AsyncLocalStorage } from "node:async_hooks";
import { isDeepStrictEqual } from "node:util";
import type { Call, CallOptions, Ending, Outcome, Run } from "../../recording.js";
import { recordCall, startCall } from "../../recording.js";
import { noteArguments, startAgent } from "../agents.js";
import type { Foreign } from "../patching.js";
import { FILE_TOOLS, resolvePaths } from "./file-paths.js";
import { isFromModel, Replies } from "./replies.js";
import type { SettingsHooks } from "./settings-hooks.js";

const FRAMEWORK = "claude-agent-sdk";
const MAIN_AGENT = "claude-code";
const DEFAULT_SUBAGENT = "general-purpose";
const DELEGATING_TOOLS = ["Agent", "Task"];
/** Claude Code's own prompt, after a deferred call has been made. */
const GO_ON = "Continue from where you left off.";
const TASK_OUTCOMES: Record<string, Outcome> = { completed: "ok", failed: "error" };

type Agent = { run: Run; replies: Replies; hasPrompt?: boolean; ending?: Ending };
type Attempt = {
  about: CallOptions;
  agent: Agent;
  cwd?: string | undefined;
  decided?: Promise<Call>;
  call?: Call;
};
type Task = { starter?: Call; callId?: string; prompt?: unknown };

export class Session {
  /** Runs a function in the context of the program's query, which has its user and its run. */
  inCaller = AsyncLocalStorage.snapshot();
  /** A model has answered, though no hook has told of a prompt or a call. */
  isUnhooked = false;
  hasHooks = false;
  #main: Agent | undefined;
  #name = MAIN_AGENT;
  #id: string | undefined;
  #lastRun: Run | undefined;
  #storing: Promise<unknown> = Promise.resolve();
  /** The runs whose turn a later prompt has joined. */
  readonly #joined: Agent[] = [];
  readonly #subagents = new Map<string, Agent>();
  readonly #tasks = new Map<string, Task>();
  /** By id, the calls whose result has not been read. */
  readonly #attempts = new Map<string, Attempt>();

  /** `home` is the `HOME` that Claude Code was given. */
  constructor(
    readonly settingsHooks: SettingsHooks,
    readonly signal?: AbortSignal,
    readonly home?: string,
  ) {}

  /** Resolves once the runs that have ended are stored. */
  stored(): Promise<unknown> {
    return this.#storing;
  }

  running(callId: string): Call | undefined {
    return this.#attempts.get(callId)?.call;
  }

  /** Records the decision for a PreToolUse hook, and returns the refusal if there is one. */
  decide(hook: Foreign, signal?: AbortSignal): Promise<Error | undefined> {
    const [agent, callId] = [this.#agentOf(hook), hook.tool_use_id];
    const known = this.#attempts.get(callId);
    this.#end(known, { outcome: "unknown" });
    const asker = known?.about ?? (hook.agent_id ? agent.replies.expect() : {});
    const about = { ...asker, tool: hook.tool_name, arguments: hook.tool_input, callId };
    return this.#start({ about, agent, cwd: hook.cwd }, signal);
  }

  /** Denies a call that is to run with other arguments, and decides on those. */
  async redecide(callId: string, given: unknown, signal?: AbortSignal): Promise<Error | undefined> {
    const attempt = this.#attempts.get(callId);
    if (!attempt?.decided || isDeepStrictEqual(attempt.about.arguments, given)) return undefined;
    this.reject(callId, "It was allowed only with other arguments.");
    const about = { ...attempt.about, arguments: given };
    return this.#start({ about, agent: attempt.agent, cwd: attempt.cwd }, signal);
  }

  reject(callId: string, error: string): void {
    this.#end(this.#attempts.get(callId), { outcome: "denied", error });
  }

  observe(hook: Foreign): void {
    const attempt = this.#attempts.get(hook.tool_use_id);
    const name = hook.hook_event_name;
    if (attempt?.call) noteArguments(attempt.call, hook.tool_input); // after a settings file's hook
    if (name === "UserPromptSubmit") this.#prompted(hook);
    else if (name === "SubagentStart") this.#agentOf(hook);
    else if (name === "PostToolUse") this.#end(attempt, { result: hook.tool_response });
    else if (name === "PostToolUseFailure") {
      this.#end(attempt, { outcome: hook.is_interrupt ? "cancelled" : "error", error: hook.error });
    } else if (name === "SubagentStop") {
      const agent = this.#subagents.get(hook.agent_id);
      if (agent) agent.ending = { result: hook.last_assistant_message };
    }
  }

  read(message: Foreign): void {
    const { type, subtype, event } = message;
    this.#id = message.session_id || this.#id;
    if (type === "assistant" && isFromModel(message)) this.#readReply(message);
    else if (type === "stream_event" && event.type === "message_delta") {
      this.#speaker(message)?.replies.latest?.finish(event.delta?.stop_reason, event.usage);
    } else if (type === "user" && Array.isArray(message.message.content)) {
      const results = message.message.content.filter((one: Foreign) => one.type === "tool_result");
      for (const block of results) this.#readResult(block, message);
    } else if (type === "result") this.#readEnd(message);
    else if (subtype === "task_started" && message.subagent_type) {
      const callId = message.tool_use_id;
      const task = { starter: this.running(callId), callId, prompt: message.prompt };
      this.#tasks.set(message.task_id, task);
      this.#subagent(message.task_id, message.subagent_type);
    } else if (subtype === "task_notification") {
      const outcome = TASK_OUTCOMES[message.status] ?? "cancelled";
      this.#endSubagent(message.task_id, { outcome, result: message.summary });
    }
  }

  /** Ends all that is open, when the process has gone or the program has left the query. */
  close(failure?: { error: unknown }): Promise<unknown> {
    const failed = failure && !this.signal?.aborted;
    const ending: Ending = { ...failure, outcome: failed ? "error" : "cancelled" };
    const ofCalls = failed ? "unknown" : "cancelled";
    for (const agent of [...this.#subagents.values()].reverse()) {
      this.#stop(agent, agent.ending ?? ending, ofCalls);
    }
    if (this.#main) this.#stop(this.#main, ending, ofCalls);
    this.#subagents.clear();
    this.#main = undefined;
    return this.#storing;
  }

  async #start(attempt: Attempt, signal?: AbortSignal): Promise<Error | undefined> {
    this.#attempts.set(attempt.about.callId as string, attempt);
    const options = { ...attempt.about, run: attempt.agent.run, signal };
    const start = (paths?: string[]) => this.inCaller(startCall, { ...options, paths });
    attempt.decided = FILE_TOOLS.includes(options.tool)
      ? resolvePaths(options.arguments, attempt.cwd ?? "", this.home, options.tool !== "Read").then(
          start,
        )
      : start();
    attempt.call = await attempt.decided;
    return attempt.call.refusal;
  }

  #end(attempt: Attempt | undefined, given: Ending): void {
    const isStopped = this.signal?.aborted && given.outcome === "error";
    const ending: Ending = isStopped ? { ...given, outcome: "cancelled" } : given;
    if (attempt?.call) attempt.call.end(ending);
    else void attempt?.decided?.then((call) => call.end(ending));
  }

  /** A prompt that is sent during a turn joins it in Claude Code, and is a run of its own here. */
  #prompted(hook: Foreign): void {
    this.#id = hook.session_id;
    this.#name = hook.agent_type ?? this.#name;
    if (this.#main && !this.#main.hasPrompt && hook.prompt === GO_ON) return;
    if (this.#main) this.#joined.push(this.#main);
    this.#main = this.#startAgent(this.#name, hook.prompt);
    this.#lastRun = this.#main.run;
  }

  #startAgent(agent: string, prompt?: unknown, parent?: Run, starter?: Call): Agent {
    const options = { agent, framework: FRAMEWORK, prompt, parent, conversationId: this.#id };
    const start = () => startAgent(options);
    const run = this.inCaller(() => (starter ? starter.within(start) : start()));
    return { run, replies: new Replies(run), hasPrompt: prompt !== undefined };
  }

  #agentOf(hook: Foreign): Agent {
    this.#id = hook.session_id;
    if (hook.agent_id) return this.#subagent(hook.agent_id, hook.agent_type || DEFAULT_SUBAGENT);
    this.#name = hook.agent_type ?? this.#name;
    return this.#mainAgent();
  }

  /** A run is started for an agent that goes on without a prompt. */
  #mainAgent(): Agent {
    this.#main ??= this.#startAgent(this.#name);
    this.#lastRun = this.#main.run;
    return this.#main;
  }

  #subagent(id: string, name: string): Agent {
    let agent = this.#subagents.get(id);
    if (!agent) {
      const { starter, prompt } = this.#tasks.get(id) ?? this.#likelyTask(id, name) ?? {};
      agent = this.#startAgent(name, prompt, starter ? undefined : this.#lastRun, starter);
      this.#subagents.set(id, agent);
    }
    return agent;
  }

  /** Finds the call that started a sub-agent whose hook came before its message, if only one can have. */
  #likelyTask(id: string, name: string): Task | undefined {
    const taken = [...this.#tasks.values()].map((task) => task.callId);
    const [only, ...others] = [...this.#attempts].filter(([callId, { about }]) => {
      const asked = (about.arguments as Foreign)?.subagent_type ?? DEFAULT_SUBAGENT;
      return DELEGATING_TOOLS.includes(about.tool) && asked === name && !taken.includes(callId);
    });
    if (!only || others.length) return undefined;
    const [callId, { about, call }] = only;
    const task = { starter: call, callId, prompt: (about.arguments as Foreign).prompt };
    this.#tasks.set(id, task);
    return task;
  }

  #endSubagent(id: string, reported: Ending): void {
    const agent = this.#subagents.get(id);
    this.#subagents.delete(id);
    this.#tasks.delete(id);
    const isOk = reported.outcome === "ok";
    if (agent)
      this.#stop(agent, (isOk && agent.ending) || reported, isOk ? "unknown" : "cancelled");
  }

  /** Ends an agent, after its last reply and the calls that it has left open. */
  #stop(agent: Agent, ending: Ending, ofCalls: Outcome): void {
    if (agent === this.#main) {
      for (const joined of this.#joined.splice(0)) {
        this.#stop(joined, { outcome: ending.outcome }, ofCalls);
      }
    }
    agent.replies.end();
    for (const [id, attempt] of this.#attempts) {
      if (attempt.agent !== agent) continue;
      this.#attempts.delete(id);
      this.#end(attempt, { outcome: ofCalls });
      if (attempt.decided || !this.isUnhooked) continue;
      this.inCaller(recordCall, { ...attempt.about, outcome: "unknown", run: agent.run });
    }
    this.#storing = Promise.all([this.#storing, agent.run.end(ending)]).then(() => {});
  }

  /** Returns a message's agent. An older Claude Code names only the call that started it. */
  #speaker(message: Foreign): Agent | undefined {
    const callId = message.parent_tool_use_id;
    if (!callId && !message.agent_id) return this.#main;
    const started = [...this.#tasks].find(([, task]) => task.callId === callId);
    return this.#subagents.get(message.agent_id ?? started?.[0]);
  }

  /** Notes a block of a response, and any call that it asks for. */
  #readReply(message: Foreign): void {
    this.isUnhooked = !this.hasHooks;
    const agent = this.#speaker(message) ?? this.#mainAgent();
    const asker = agent.replies.read(message);
    for (const block of message.message.content) {
      if (block.type.endsWith("tool_result")) {
        const is_error = Boolean(block.content?.type?.endsWith("error")); // the API ran this tool
        this.#readResult({ is_error, ...block }, message);
      } else if (block.type.endsWith("tool_use") && !this.#attempts.has(block.id)) {
        const about = { ...asker, tool: block.name, arguments: block.input, callId: block.id };
        this.#attempts.set(block.id, { about, agent });
      }
    }
  }

  #readResult(block: Foreign, message: Foreign): void {
    const attempt = this.#attempts.get(block.tool_use_id);
    if (!attempt) return;
    this.#attempts.delete(block.tool_use_id);
    const reply = attempt.agent.replies.latest;
    if (reply && message.type === "user") reply.hasResults = true;
    const note = message.tool_result_meta?.find((one: Foreign) => one.id === block.tool_use_id);
    const ending: Ending = block.is_error
      ? { outcome: whyNot(note), error: block.content }
      : { result: block.content };
    if (attempt.decided) this.#end(attempt, ending);
    // The API ran it, or there is no such tool, or its input was invalid, or hooks are off.
    else this.inCaller(recordCall, { ...attempt.about, ...ending, run: attempt.agent.run });
  }

  #readEnd(message: Foreign): void {
    const reason: string = message.terminal_reason ?? "";
    const stopped = reason.startsWith("aborted") || this.signal?.aborted ? "cancelled" : undefined;
    const outcome = reason === "tool_deferred" ? "deferred" : stopped;
    const ending: Ending = message.is_error
      ? { outcome: "error", error: message.errors?.join("\n") || message.result }
      : { result: message.structured_output ?? message.result };
    if (this.#main) this.#stop(this.#main, outcome ? { outcome } : ending, outcome ?? "unknown");
    this.#main = undefined;
  }
}

/** Tells why a call failed. Claude Code also calls an interrupted one "rejected". */
function whyNot(note: Foreign): Outcome {
  const kind = note?.non_execution_kind;
  const wasStopped = note?.call_ended?.startsWith("stopped");
  if (wasStopped || kind === "interrupted" || kind === "cancelled") return "cancelled";
  return kind ? "denied" : "error";
}
