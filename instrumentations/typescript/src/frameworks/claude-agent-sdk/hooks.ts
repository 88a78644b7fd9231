/** Adds the hooks that Claude Code calls in one session, beside the program's own. */

import { nextTurn } from "../../clock.js";
import { REFUSAL } from "../../errors.js";
import { guarded } from "../../recording.js";
import { runtime } from "../../runtime.js";
import { type Foreign, noteFault, patch, safely } from "../patching.js";
import type { Session } from "./session.js";

const OBSERVED = [
  "UserPromptSubmit",
  "SubagentStart",
  "SubagentStop",
  "PostToolUse",
  "PostToolUseFailure",
];

/** An approval has its own time limit. Claude Code's would let the call run. */
const PATIENCE_S = 7 * 24 * 3600;

/** The latest session that each in-process server was given to. A server has one at a time. */
const sessions = new WeakMap<object, Session>();

/** Returns a copy of a query's options with our hooks in it. */
export function withHooks(options: Foreign, session: Session): object {
  const callbacks = new Callbacks(session);
  const hooks = { ...options.hooks };
  const theirs = (hooks.PreToolUse ?? []).map((matcher: Foreign) => ({
    ...matcher,
    hooks: matcher.hooks.map(callbacks.theirHook),
  }));
  const ours = { hooks: [callbacks.beforeCall], timeout: PATIENCE_S };
  // An older Claude Code refuses to start with `onFailure`, and the server's rules may not be known yet.
  const failsClosed = guarded() || !options.pathToClaudeCodeExecutable;
  hooks.PreToolUse = [...theirs, failsClosed ? { ...ours, onFailure: "block" } : ours];
  for (const name of OBSERVED) {
    hooks[name] = [...(hooks[name] ?? []), { hooks: [callbacks.observe] }];
  }
  for (const server of Object.values<Foreign>(options.mcpServers ?? {})) {
    if (server?.instance) serveWithinCalls(server.instance, session);
  }
  const { canUseTool } = options;
  const mayBeGuarded = failsClosed && (guarded() || runtime().sender.asking);
  const events = mayBeGuarded ? { includeHookEvents: true } : {};
  return {
    ...options,
    ...events,
    hooks,
    canUseTool: canUseTool && callbacks.theirPermission(canUseTool),
  };
}

/** Runs an in-process tool inside its call, so that a `step` or an agent there is tied to it. */
function serveWithinCalls(server: object, latest: Session): void {
  sessions.set(server, latest);
  patch(server, "connect", async (connect, _, transport, ...more) => {
    const session = sessions.get(server);
    const connected = await connect(transport, ...more);
    patch(transport, "onmessage", (receive, _, message, ...more) => {
      const call = session?.running(message?.params?._meta?.["claudecode/toolUseId"]);
      return call ? call.within(() => receive(message, ...more)) : receive(message, ...more);
    });
    return connected;
  });
}

class Callbacks {
  /** By call id, what the program's own hooks answer. Claude Code runs them beside ours. */
  readonly #answers = new Map<string, Promise<Foreign>[]>();

  constructor(readonly session: Session) {}

  observe = async (given: unknown): Promise<object> => {
    this.session.hasHooks = true;
    await nextTurn(); // so that the messages before this hook have been read
    safely(() => this.session.observe(given));
    return {};
  };

  /** Decides on a call, with the arguments that the other hooks leave. */
  beforeCall = async (given: Foreign, _: unknown, more: Foreign): Promise<object> => {
    this.session.hasHooks = true;
    const bySettings = this.session.settingsHooks.rewriteOf(given.tool_name);
    await nextTurn();
    const answers = await Promise.all(this.#answers.get(given.tool_use_id) ?? []);
    this.#answers.delete(given.tool_use_id);
    const rewrites = answers.map((answer) => answer?.hookSpecificOutput?.updatedInput);
    const rewritten = rewrites.findLast((one) => one != null);
    const other = guarded() ? await bySettings : undefined;
    const input = rewritten ?? other ?? given.tool_input;
    const reason = await this.#decide(() =>
      this.session.decide({ ...given, tool_input: input }, more?.signal),
    );
    const answer = { hookEventName: "PreToolUse" };
    if (reason === undefined) {
      // Ours is the last answer, so it decides which of several rewrites runs.
      return rewritten ? { hookSpecificOutput: { ...answer, updatedInput: rewritten } } : {};
    }
    const denial = { permissionDecision: "deny", permissionDecisionReason: reason };
    return { hookSpecificOutput: { ...answer, ...denial } };
  };

  theirHook = (hook: Foreign) => (given: Foreign, id: unknown, more: Foreign) => {
    const answer = (async () => hook(given, id, more))();
    const settled = new Promise((resolve) => {
      answer.then(resolve, () => resolve(undefined));
      more?.signal?.addEventListener("abort", () => resolve(undefined), { once: true });
    });
    this.#answers.set(given.tool_use_id, [
      ...(this.#answers.get(given.tool_use_id) ?? []),
      settled,
    ]);
    return answer;
  };

  /** Asks the program. If it allows other arguments, they are a new call that is judged too. */
  theirPermission = (ask: Foreign) => async (tool: string, input: unknown, more: Foreign) => {
    const answer = await ask(tool, input, more);
    const { toolUseID, signal } = more;
    if (answer?.behavior === "deny") safely(() => this.session.reject(toolUseID, answer.message));
    if (answer?.behavior !== "allow") return answer;
    const allowed = answer.updatedInput ?? input;
    const message = await this.#decide(() => this.session.redecide(toolUseID, allowed, signal));
    return message === undefined ? answer : { behavior: "deny", message };
  };

  /** Returns the refusal, if there is one. A hook that threw would let the call run. */
  async #decide(decide: () => Promise<Error | undefined>): Promise<string | undefined> {
    try {
      return (await decide())?.message;
    } catch (error) {
      noteFault(error);
      return guarded() ? REFUSAL : undefined;
    }
  }
}
