/** What a process has one of: its settings, its sender, and its part in the server's rules. */

import { setTimeout } from "./clock.js";
import { type Content, type Encoded, encode, kept } from "./contents.js";
import { messageOf, report, UsageError } from "./errors.js";
import { clearText } from "./ids.js";
import { limits } from "./sending/outages.js";
import type { Ref } from "./sending/outbox.js";
import { Sender } from "./sending/sender.js";
import { type Options, readSettings, type Settings } from "./settings.js";
import type { SpanQueue } from "./spans/queue.js";
import { Verdicts } from "./verdicts.js";

/** A process that has recorded nothing writes its start after this long. */
const SHORT_LIFE = 60_000;

export class Runtime {
  readonly sender: Sender;
  readonly verdicts: Verdicts;
  spans: SpanQueue | undefined;
  /** The newest record when a stop gave up. No exit waits for it again. */
  #abandoned: unknown;
  #hasStopped = false;

  constructor(readonly settings: Settings) {
    settings.service = clearText(settings.service) ?? "";
    this.sender = new Sender(settings);
    this.sender.countHeld = () => this.spans?.size ?? 0;
    this.verdicts = new Verdicts(this.sender, settings.service);
    void this.sender.ask();
    setTimeout(() => this.#hasStopped || this.sender.start(), SHORT_LIFE).unref();
  }

  /** Return a payload as it may be kept. What cannot be encoded is left out, with a gap. */
  encode(content: Content): Encoded {
    const encoded = encode(this.settings, kept(this.settings, content));
    if (encoded.unrecorded.length) this.sender.lose("value");
    return encoded;
  }

  /** Run a piece of recording. A fault in it becomes a gap, and is not thrown. */
  harmless(record: () => void): void {
    try {
      record();
    } catch (error) {
      report(`could not record: ${messageOf(error)}`);
      this.sender.lose("fault");
    }
  }

  /** Wait briefly for a record and for what is owed to budgets, as a function may be frozen next. */
  async waitFor(ref: Ref): Promise<void> {
    const { sender, verdicts } = this;
    await sender.waitOnce(ref);
    if (ref.state === "stored" && verdicts.hasDue && !(await verdicts.flush()))
      sender.outages.noteWait();
  }

  async flush(): Promise<boolean> {
    const others = [this.spans?.flush(limits.flush) ?? true, this.verdicts.flush(limits.flush)];
    return (await Promise.all([this.sender.flush(limits.flush), ...others])).every(Boolean);
  }

  async stop(isExit: boolean): Promise<void> {
    this.#hasStopped = true;
    if (this.#isDrained()) return;
    // What these lose becomes a gap, which must come before the stop.
    if (this.spans?.size || this.verdicts.hasDue) await this.flush();
    this.#queueStop(isExit);
    await this.sender.flush(limits.flush);
    this.#reportUnsent();
    this.sender.pause();
  }

  /** Stop while the thread is blocked, since after `process.exit` no event loop runs. */
  stopNow(): void {
    if (this.#isDrained()) return;
    const { sender } = this;
    const deadline = Date.now() + (sender.outages.hasWaited ? limits.patience : limits.flush);
    try {
      this.spans?.flushNow(deadline);
      if (this.verdicts.hasDue) sender.flushNow(deadline);
      if (!sender.outbox.entries.length) this.verdicts.flushNow(deadline);
    } catch {
      // What is left is reported below.
    }
    this.#queueStop(true);
    sender.flushNow(deadline);
    this.#reportUnsent();
  }

  #isDrained(): boolean {
    const { outbox, process } = this.sender;
    const isSent = !outbox.entries.length || outbox.entries.at(-1) === this.#abandoned;
    return isSent && !process.isOpen && !this.spans?.size;
  }

  #queueStop(isExit: boolean): void {
    const lost = this.spans?.abandon();
    if (lost) this.sender.lose("overflow", lost);
    this.sender.stop(isExit);
  }

  #reportUnsent(): void {
    const { outbox, problem, rules } = this.sender;
    this.#abandoned = outbox.entries.at(-1);
    if (this.#abandoned)
      report(`is stopping with ${outbox.countUnsent()} records unsent: ${problem}`);
    if (rules && this.verdicts.hasDue) report("is stopping with calls not evaluated");
  }
}

let current: Runtime | undefined;
/** Earlier runtimes stay, since runs that began under them end there. */
const all = new Set<Runtime>();

/**
 * Start recording with these options, and for the rest with the OTEL_WITNESS_* variables.
 *
 * It throws UsageError if a setting is wrong. Without it, the first use reads the variables.
 */
export function configure(options: Options = {}): void {
  start(options);
}

function start(options: Options): Runtime {
  if (!Promise.withResolvers)
    throw new UsageError(`otel-witness needs Node.js 22, not ${process.version}`);
  const next = new Runtime(readSettings(options));
  if (!all.size) {
    process.on("beforeExit", () => void stopAll(true));
    process.on("exit", () => {
      for (const one of all) one.harmless(() => one.stopNow());
    });
  }
  void current?.stop(false);
  all.add(next);
  current = next;
  return next;
}

/** Throws UsageError if the settings are wrong. */
export function runtime(): Runtime {
  return current ?? start({});
}

async function stopAll(isExit: boolean): Promise<void> {
  await Promise.allSettled([...all].map((one) => one.stop(isExit)));
}

/** Wait until the server has every record so far, and return whether it does. It never rejects. */
export async function flush(): Promise<boolean> {
  return (await Promise.all([...all].map((one) => one.flush()))).every(Boolean);
}

/** Record that this process stops, and send what waits. A later record starts it again. */
export function shutdown(): Promise<void> {
  return stopAll(false);
}
