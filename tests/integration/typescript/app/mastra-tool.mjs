// A tool that is made before otel-witness/mastra is imported.
import { createTool } from "@mastra/core/tools";
import { z } from "zod";

export const ran = [];
export const refund = createTool({
  id: "refund",
  description: "Pay money back.",
  inputSchema: z.object({ amount: z.number() }),
  outputSchema: z.string(),
  execute: async ({ amount }) => ran.push(amount) && `paid ${amount}`,
});
