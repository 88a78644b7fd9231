// The package builds without Mastra, whose members are probed when `witness` runs.
declare module "@mastra/core/*";
