/** Mastra: `witness(Agent)`. */

/// <reference path="./mastra/modules.d.ts" />

import { createRequire } from "node:module";
import * as agents from "@mastra/core/agent";
import * as tools from "@mastra/core/tools";
import * as workflows from "@mastra/core/workflows";
import { UsageError } from "../errors.js";
import { guarded } from "../recording.js";
import { hookDirectCalls, watchNewTools } from "./mastra/direct.js";
import { MastraRun, type Options, type Output, runOf } from "./mastra/run.js";
import { hookSources } from "./mastra/sources.js";
import { hookSteps } from "./mastra/steps.js";
import { markCovered, type Tools, wrapBuilt } from "./mastra/tools.js";
import { cannotHook, type Foreign, patch } from "./patching.js";
import { cannotHookNow, markUnhooked } from "./unhooked.js";

type AgentClass = abstract new (options: never) => object;

const GENERATES = ["generate", "generateLegacy", "resumeGenerate"];
const STREAMS = ["stream", "resumeStream"];
const NETWORKS = ["network", "resumeNetwork"];
const NEEDED = ["convertTools", "formatTools", "getProcessorRunner"];

const imported = { ...tools, ...workflows };
watchNewTools(imported); // the program's other imports, which make its tools, run before `witness`

/**
 * Records and guards the tool calls of every Mastra agent, whenever it was made, and direct ones.
 *
 * It takes the class `Agent` so that it hooks the copy of Mastra that the application uses.
 */
export function witness(Agent: AgentClass): void {
  const methods: Foreign = Agent?.prototype;
  if (typeof methods?.generate !== "function") {
    throw new UsageError('witness needs the class Agent, from "@mastra/core/agent"');
  }
  guarded(); // throws if a setting is wrong
  const missing = NEEDED.find((name) => typeof methods[name] !== "function");
  if (missing) {
    const why = `Agent has no ${missing}`;
    markUnhooked(methods, [...GENERATES, ...STREAMS, "streamLegacy", ...NETWORKS], "Mastra", why);
    cannotHook("Mastra", why);
    return;
  }
  hookSources(methods);
  hookTools(methods, hookSteps(Agent));
  for (const name of GENERATES) hookRun(methods, name, finish);
  for (const name of STREAMS) hookRun(methods, name, watch);
  markUnhooked(methods, NETWORKS, "Mastra's agent networks", "they call tools directly");
  if (!hookDirectCalls(copyOf(Agent))) cannotHook("Mastra's tools", "a new one is not announced");
}

/** Returns the tools and workflows of the build, ESM or CommonJS, that has this class. */
function copyOf(Agent: AgentClass): object {
  if (Agent === agents.Agent || Agent.prototype instanceof agents.Agent) return imported;
  try {
    const require = createRequire(import.meta.url);
    return { ...require("@mastra/core/tools"), ...require("@mastra/core/workflows") };
  } catch {
    return imported; // a bundle
  }
}

/** All of an agent's tools meet in `formatTools`, before its own hooks are put around them. */
function hookTools(methods: Foreign, stepsAreHooked: Promise<boolean>): void {
  patch(methods, "formatTools", (format, agent, ...given) => {
    const tools: Tools = format(...given);
    wrapBuilt(tools, agent, runOf(agent));
    return tools;
  });
  patch(methods, "wrapToolsWithHooks", (addHooks, agent, tools: Tools, ...rest) => {
    wrapBuilt(tools, agent, runOf(agent));
    const withHooks = addHooks(tools, ...rest);
    markCovered(withHooks);
    return withHooks;
  });
  patch(methods, "convertTools", async (convert, agent, ...given) => {
    if (!(await stepsAreHooked)) {
      await cannotHookNow("Mastra's steps", "no runner of processors was found");
    }
    const [tools, run] = [await convert(...given), runOf(agent)];
    wrapBuilt(tools, agent, run);
    run?.begin(tools);
    return tools;
  });
}

function hookRun(methods: Foreign, name: string, then: typeof finish | typeof watch): void {
  const resumes = name.startsWith("resume");
  patch(methods, name, async (start, agent, ...given) => {
    const [first, options] = given as [Foreign, Options?];
    if (options?.untilIdle) return start(...given); // it calls this method for each of its runs
    const run = new MastraRun(agent, resumes ? undefined : first, options ?? {});
    run.answer = resumes ? first : undefined;
    try {
      const output = await run.within(() => start(...given));
      await then(run, output);
      return output;
    } catch (error) {
      await run.fail(error);
      throw error;
    }
  });
}

function finish(run: MastraRun, output: Output): Promise<void> {
  return run.finish(output);
}

interface Stream extends Omit<Output, "suspendPayload"> {
  status?: string;
  suspendPayload?: Promise<Output["suspendPayload"]>;
  _waitUntilFinished?(): Promise<void>;
  _getImmediateText?(): string;
  _getImmediateObject?(): unknown;
}

/** Ends the run when its stream ends. Its public promises would start to read the stream. */
function watch(run: MastraRun, stream: Stream): void {
  if (!stream._waitUntilFinished) {
    void run.end({ outcome: "unknown" });
    return;
  }
  const ended = async () => {
    await stream._waitUntilFinished?.();
    const { runId, error, tripwire, status } = stream;
    await run.finish({
      runId,
      error,
      tripwire,
      text: stream._getImmediateText?.(),
      object: stream._getImmediateObject?.(),
      finishReason: status === "canceled" ? "aborted" : status,
      suspendPayload: status === "suspended" ? await stream.suspendPayload : undefined,
    });
  };
  ended().catch((error) => run.fail(error));
}
