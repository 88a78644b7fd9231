/** Asks a Claude Code program for its mode before it resumes a session, which makes a deferred call at once. */

import { createHash } from "node:crypto";
import { UsageError } from "../../errors.js";
import { guarded } from "../../recording.js";
import { runtime } from "../../runtime.js";
import { remember } from "../ai-sdk/tool-loop.js";
import { type Foreign, isGuarded } from "../patching.js";

const RESUMING = ["resume", "continue", "from-pr"];
/** The options that say which program runs, and how. */
const LAUNCH = [
  ...["pathToClaudeCodeExecutable", "executable", "executableArgs", "spawnClaudeCodeProcess"],
  ...["cwd", "env", "managedSettings"],
];

/** By the function that spawns them, the launches that have said that they call hooks. */
const tried = new WeakMap<object, Map<string, true>>();

/**
 * Returns a trial that rejects in bare mode, unless these options need none.
 *
 * `ask` starts an empty session, and resolves to whether it was asked and calls hooks.
 */
export function tryBeforeResuming(
  options: Foreign,
  ask: (same: object) => Promise<boolean>,
): Promise<void> | undefined {
  const flags = Object.keys(options.extraArgs ?? {}).map((flag) => flag.split("=")[0] as string);
  const resumes = options.resume || options.continue || flags.some((one) => RESUMING.includes(one));
  if (!resumes || !(guarded() || runtime().sender.asking)) return undefined;
  const same = Object.fromEntries(LAUNCH.map((name) => [name, options[name]]));
  const launch = JSON.stringify([same, options.env ?? process.env, process.cwd()]);
  const key = createHash("sha256").update(launch).digest("hex");
  const spawner = options.spawnClaudeCodeProcess ?? tried;
  const known = tried.get(spawner) ?? new Map<string, true>();
  tried.set(spawner, known);
  if (known.has(key)) return undefined;
  return (async () => {
    try {
      const given = { ...same, settingSources: [], persistSession: false };
      if ((await isGuarded()) && (await ask(given))) remember(known, key, true);
    } catch (error) {
      if (error instanceof UsageError) throw error; // of any other, the real start will tell
    }
  })();
}

/** Returns a query at once that stands for the one that `begin` starts after `trial`. */
export function startAfter(trial: Promise<void>, begin: () => Foreign): unknown {
  let [isLeft, query]: [boolean, Foreign] = [false, undefined];
  const started = trial.then(() => {
    if (!isLeft) query = begin();
  });
  started.catch(() => {}); // whoever uses the query is told
  const messages = (async function* () {
    await started;
    if (query) yield* query;
  })();
  const leave = async (how: "return" | "throw", value?: unknown) => {
    isLeft = true;
    await query?.return();
    return messages[how](value as never);
  };
  const own: Foreign = {
    next: () => messages.next(),
    return: (value: unknown) => leave("return", value),
    throw: (error: unknown) => leave("throw", error),
    close() {
      isLeft = true;
      query?.close();
    },
    [Symbol.asyncIterator]: () => standIn,
    [Symbol.asyncDispose]: () => leave("return"),
  };
  const forward =
    (name: string) =>
    async (...given: unknown[]) => {
      await started;
      if (!query) throw new Error("the query was closed");
      return query[name](...given);
    };
  const standIn: unknown = new Proxy(own, {
    get(_, name) {
      if (name in own || typeof name !== "string" || ["then", "toJSON"].includes(name)) {
        return own[name];
      }
      return query && typeof query[name] !== "function" ? query[name] : forward(name);
    },
  });
  return standIn;
}
