/**
 * Finds what the PreToolUse hooks of settings files and plugins make of a call's arguments.
 *
 * Claude Code runs them beside ours, and the last rewrite to arrive wins. Its hook events name no
 * call, but those that start for a call come just before our own hook is asked about it.
 */

import { type Foreign, patch, safely } from "../patching.js";

const EVENTS = ["hook_started", "hook_progress", "hook_response"];
/** Claude Code tells of these hooks even unasked. */
const ALWAYS_TOLD = ["SessionStart", "Setup"];

type Running = { name: string; answered?: (rewrite: unknown) => void };

export class SettingsHooks {
  /** A hook that Claude Code does not wait for looks like any other, and must not hold a call up. */
  #hasBackground = false;
  readonly #running = new Map<string, Running>();

  /** `areOurs` says that the program did not ask for hook events. */
  constructor(readonly areOurs: boolean) {}

  /** Sees each message as it is queued, since only then is it in order with the calls of hooks. */
  watch(query: Foreign): void {
    patch(query.inputStream, "enqueue", (enqueue, _, message) => {
      safely(() => this.#read(message));
      return enqueue(message);
    });
  }

  /** Takes Claude Code's list of its hooks, which an old one does not give. */
  noteListed(hooks?: Foreign[]): void {
    const running = hooks?.filter((one) => one.event === "PreToolUse" && !one.disabled);
    this.#hasBackground = running?.some((one) => one.runsInBackground) ?? true;
  }

  hides(message: Foreign): boolean {
    const isEvent = message?.type === "system" && EVENTS.includes(message.subtype);
    return this.areOurs && isEvent && !ALWAYS_TOLD.includes(message.hook_event);
  }

  /** Takes the hooks that have just started for a call, and resolves to their last rewrite. */
  async rewriteOf(tool: string): Promise<unknown> {
    let last: unknown;
    const started = [...this.#running.values()].filter(
      (one) => !one.answered && one.name === `PreToolUse:${tool}`,
    );
    const answers = started.map(
      (one) =>
        new Promise<void>((resolve) => {
          one.answered = (rewrite) => {
            last = rewrite ?? last;
            resolve();
          };
        }),
    );
    if (!this.#hasBackground) await Promise.all(answers);
    return last;
  }

  #read({ subtype, hook_event, hook_id, hook_name, outcome, stdout, output }: Foreign): void {
    if (hook_event !== "PreToolUse") return;
    if (subtype === "hook_started") this.#running.set(hook_id, { name: hook_name });
    if (subtype !== "hook_response") return;
    const rewrite = outcome === "success" ? rewriteIn(stdout || output) : undefined;
    this.#running.get(hook_id)?.answered?.(rewrite);
    this.#running.delete(hook_id);
  }
}

function rewriteIn(printed: string): unknown {
  try {
    const { hookEventName, updatedInput } = JSON.parse(printed).hookSpecificOutput;
    return hookEventName === "PreToolUse" ? updatedInput : undefined;
  } catch {
    return undefined;
  }
}
