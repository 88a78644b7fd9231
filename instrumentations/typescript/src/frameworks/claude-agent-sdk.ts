/** Records and guards the Claude Agent SDK, whose agent loop runs in a Claude Code process. */

import { UsageError } from "../errors.js";
import { guarded } from "../recording.js";
import { BareCheck, isBare, neverBare, noHooks } from "./claude-agent-sdk/hookless.js";
import { withHooks } from "./claude-agent-sdk/hooks.js";
import { follow } from "./claude-agent-sdk/query.js";
import { startAfter, tryBeforeResuming } from "./claude-agent-sdk/resuming.js";
import { Session } from "./claude-agent-sdk/session.js";
import { SettingsHooks } from "./claude-agent-sdk/settings-hooks.js";
import { type Foreign, isGuarded, patch } from "./patching.js";

/**
 * Returns the SDK's `query`, `startup` or `prewarm`, with hooks added to each session that it starts.
 *
 * The options that the program passes are not changed.
 */
export function witness<Start extends (parameters: never) => unknown>(start: Start): Start {
  if (typeof start !== "function") {
    throw new UsageError("witness() takes the Claude Agent SDK's query function");
  }
  guarded(); // throws if a setting is wrong
  if (ours.has(start)) return start;
  const hooked = ({ options = {}, ...parameters }: Foreign = {}) => {
    const bare = isBare(options);
    if (bare && guarded()) noHooks();
    const hasPrompt = "prompt" in parameters;
    const begin = () => startSession(start, parameters, options, bare);
    const trial = tryBeforeResuming(options, (same) => callsHooks(start, same, hasPrompt, bare));
    if (!trial) return begin();
    return hasPrompt ? startAfter(trial, begin) : trial.then(begin);
  };
  ours.add(hooked);
  return hooked as unknown as Start;
}

const ours = new WeakSet<object>();

function startSession(start: Foreign, parameters: Foreign, options: Foreign, bare: boolean) {
  const asksForEvents =
    options.includeHookEvents || "include-hook-events" in (options.extraArgs ?? {});
  const others = new SettingsHooks(!asksForEvents);
  const session = new Session(others, options.abortController?.signal, options.env?.HOME);
  const check = new BareCheck(options, bare, others);
  const hookedOptions = withHooks(bare ? options : neverBare(options), session);
  const begin = (more: object): Foreign =>
    start({ ...parameters, ...more, options: hookedOptions });
  const started =
    "prompt" in parameters
      ? check.start(parameters.prompt, (prompt) => begin({ prompt }))
      : begin({});
  return started instanceof Promise
    ? followLater(started, session, check)
    : follow(started, session, check);
}

/** Starts a session that gets no prompt, and throws UsageError if it is in bare mode. */
async function callsHooks(start: Foreign, same: object, hasPrompt: boolean, bare: boolean) {
  if (bare) noHooks();
  const options = neverBare(same);
  const prompt = { [Symbol.asyncIterator]: () => ({ next: () => new Promise(() => {}) }) };
  const started = await start(hasPrompt ? { prompt, options } : { options });
  let query = started;
  try {
    if (!hasPrompt) query = started.query(prompt);
    return await new BareCheck(options, false).ask(query);
  } finally {
    query.close();
  }
}

/** A process that is started ahead of its prompt gives its query later. */
async function followLater(started: Promise<Foreign>, session: Session, check: BareCheck) {
  const checked = check.isKnown && isGuarded().then(() => check.noHooks());
  const [warm] = await Promise.all([started, checked]).catch((error) => {
    started.then((unused) => unused.close()).catch(() => {});
    throw error;
  });
  const run = (prompt: unknown, begin: (held: unknown) => unknown) =>
    follow(check.start(prompt, begin), session, check);
  patch(warm, "query", (begin, _, prompt, ...more) => run(prompt, (held) => begin(held, ...more)));
  patch(warm, "claim", (begin, _, given, ...more) =>
    run(given?.prompt, (prompt) => begin({ ...given, prompt }, ...more)),
  );
  return warm;
}
