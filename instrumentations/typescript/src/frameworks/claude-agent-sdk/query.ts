/** Shows a session each message of a query as it arrives, however far the program has read. */

import { AsyncLocalStorage } from "node:async_hooks";
import { EventEmitter, on } from "node:events";
import { type Foreign, patch, safely } from "../patching.js";
import type { BareCheck } from "./hookless.js";
import type { Session } from "./session.js";

/** If the check fails, the query ends with that error. */
export function follow(query: Foreign, session: Session, check: BareCheck): unknown {
  session.inCaller = AsyncLocalStorage.snapshot();
  session.settingsHooks.watch(query);
  const source: AsyncIterator<unknown> = query[Symbol.asyncIterator]();
  const leave = query.return.bind(query);
  const relay = new EventEmitter();
  const arrived = on(relay, "message", { close: ["end"] });
  let failure: { error: unknown } | undefined;
  let isLeft = false;

  async function pump(): Promise<void> {
    try {
      for (let next = await source.next(); !next.done; next = await source.next()) {
        if (session.settingsHooks.hides(next.value)) continue;
        safely(() => session.read(next.value));
        if (session.isUnhooked) check.noHooks();
        relay.emit("message", next.value);
      }
      if (check.isUnanswered && !isLeft) throw new Error("Claude Code ended before its prompt");
    } catch (error) {
      failure = { error };
      query.close?.();
    }
    failure = check.failure ?? failure;
    await session.close(failure);
    relay.emit("end");
  }

  async function stop(): Promise<void> {
    isLeft = true;
    await leave();
    await session.close();
  }

  async function* read(): AsyncGenerator<unknown> {
    try {
      for await (const [message] of arrived) {
        if (message.type === "result") await session.stored();
        yield message;
      }
      if (failure) throw failure.error;
    } finally {
      await stop();
    }
  }

  const messages = read();
  patch(query, "close", (close) => {
    isLeft = true;
    return close();
  });
  patch(query, "next", () => messages.next());
  patch(query, "return", (_, __, value) => stop().then(() => messages.return(value)));
  patch(query, "throw", (_, __, error) => stop().then(() => messages.throw(error)));
  Object.defineProperty(query, Symbol.asyncIterator, { value: () => messages });
  void pump();
  return query;
}
