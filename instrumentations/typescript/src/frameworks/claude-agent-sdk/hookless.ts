/** Keeps a guarded program from a Claude Code that calls no hooks. */

import { readFileSync } from "node:fs";
import { homedir } from "node:os";
import { join, resolve } from "node:path";
import { messageOf } from "../../errors.js";
import { guarded } from "../../recording.js";
import { runtime } from "../../runtime.js";
import { cannotHook, type Foreign, isGuarded, patch } from "../patching.js";
import type { SettingsHooks } from "./settings-hooks.js";

const BARE = "CLAUDE_CODE_SIMPLE";

/**
 * Returns whether options start Claude Code in bare mode, where it skips the SDK's hooks too.
 *
 * An old Claude Code also takes the variable from a project's settings.
 */
export function isBare(options: Foreign, isOld = false): boolean {
  const env = options.env ?? process.env;
  const [home, own] = [env.HOME ?? homedir(), env.CLAUDE_CONFIG_DIR];
  const files = {
    ...(isOld && { local: ".claude/settings.local.json", project: ".claude/settings.json" }),
    user: join(own ?? join(home, ".claude"), "settings.json"),
  };
  const chosen = Object.entries(files).filter(
    ([name]) => options.settingSources?.includes(name) ?? true,
  );
  const byRank = [
    options.settings,
    ...chosen.map(([, path]) => path),
    join(own ?? home, ".claude.json"),
  ];
  const values = byRank.map((one) => settingsIn(one, options.cwd)?.env?.[BARE]);
  const value = values.find((one) => one != null) ?? env[BARE];
  return "bare" in (options.extraArgs ?? {}) || /^(1|true|yes|on)$/i.test(String(value).trim());
}

/** Returns options whose settings outrank a bare mode that is later written to the user's file. */
export function neverBare(options: Foreign): Foreign {
  const { settings = {}, extraArgs = {} } = options;
  if (typeof settings !== "object" || "settings" in extraArgs) return options;
  return { ...options, settings: { ...settings, env: { ...settings?.env, [BARE]: "0" } } };
}

/** Reads settings that are an object, JSON or a path. Claude Code reports those that are wrong. */
function settingsIn(given: Foreign, cwd = "."): Foreign {
  if (typeof given !== "string") return given;
  try {
    const text = given.trim().startsWith("{") ? given : readFileSync(resolve(cwd, given), "utf8");
    return JSON.parse(text.trim());
  } catch {
    return undefined;
  }
}

export function noHooks(): void {
  cannotHook("Claude Code", "it calls no hooks, as in bare mode");
}

/** Holds each prompt of a guarded session back until Claude Code has said that it calls hooks. */
export class BareCheck {
  /** The error with which the query must end. */
  failure: { error: unknown } | undefined;
  /** A prompt still waits for the answer. */
  isUnanswered = false;
  #query: Foreign;
  #answer: Promise<boolean> | undefined;
  #hasWarned = false;

  /** `isKnown` says that the options or the settings already show bare mode. */
  constructor(
    readonly options: Foreign,
    readonly isKnown: boolean,
    readonly settingsHooks?: SettingsHooks,
  ) {}

  /** Starts a query through `begin`, with a prompt that waits for the check. */
  start(prompt: Foreign, begin: (held: unknown) => Foreign): Foreign {
    const isText = typeof prompt === "string";
    const isHeld = isText ? guarded() || runtime().sender.asking : prompt?.[Symbol.asyncIterator];
    const query = begin(isHeld ? this.#held(prompt) : prompt);
    this.#query = query;
    if (isText && isHeld) query.setIsSingleUserTurn?.(true);
    if (!isHeld) void this.#admits();
    patch(query, "streamInput", (send, _, more) => send(this.#held(more)));
    return query;
  }

  /** Throws under rules or `strict`, and otherwise warns once. */
  noHooks(): void {
    if (guarded() || !this.#hasWarned) noHooks();
    this.#hasWarned = true;
  }

  async *#held(prompt: Foreign): AsyncIterable<unknown> {
    if (!(await this.#admits())) return;
    const isText = typeof prompt === "string";
    for await (const message of isText ? [asMessage(prompt)] : prompt) {
      if (!(await this.#admits())) return; // rules may have come since the last one
      yield message;
    }
  }

  /** Returns whether a prompt may be sent. A process that has just started first hears of its rules. */
  async #admits(): Promise<boolean> {
    try {
      const mustAsk = await isGuarded();
      if (this.isKnown) this.noHooks();
      if (!mustAsk) return true;
      this.#answer ??= this.ask(this.#query);
      return await this.#answer;
    } catch (error) {
      this.failure ??= { error };
      this.#query?.close?.();
      return false;
    }
  }

  /** Asks the process, which also knows of wrappers and managed settings. False if it has gone. */
  async ask(query: Foreign): Promise<boolean> {
    let greeting: Foreign;
    let listing: Foreign;
    this.isUnanswered = true;
    try {
      greeting = await query.initializationResult?.();
      if (greeting?.claude_code_version) listing = await query.getHooksListing?.();
    } catch (error) {
      if (!greeting) return false; // the query ends with the SDK's own error
      const why = messageOf(error);
      if (!why.includes("Unsupported")) {
        if ((error as Foreign)?.errorClass !== "control_request_failed") return false;
        cannotHook("Claude Code", `it did not say whether it calls hooks: ${why}`);
      }
    }
    this.isUnanswered = false;
    this.settingsHooks?.noteListed(listing?.hooks);
    if (listing ? listing.bareMode != null : isBare(this.options, true)) noHooks();
    return true;
  }
}

function asMessage(text: string): object {
  const message = { role: "user", content: [{ type: "text", text }] };
  return { type: "user", session_id: "", message, parent_tool_use_id: null };
}
