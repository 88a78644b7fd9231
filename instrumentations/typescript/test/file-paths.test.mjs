import assert from "node:assert/strict";
import {
  linkSync,
  mkdirSync,
  mkdtempSync,
  realpathSync,
  rmSync,
  symlinkSync,
  writeFileSync,
} from "node:fs";
import files from "node:fs/promises";
import { syncBuiltinESMExports } from "node:module";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, test } from "node:test";
import { resolvePaths } from "../dist/frameworks/claude-agent-sdk/file-paths.js";

const top = realpathSync(mkdtempSync(join(tmpdir(), "paths-")));
after(() => rmSync(top, { recursive: true }));
mkdirSync(join(top, "vault/inner"), { recursive: true });
symlinkSync("vault/inner", join(top, "link"));
symlinkSync("loop", join(top, "loop"));

const found = (file_path) => resolvePaths({ file_path }, top, join(top, "vault"));

test("a path that is already plain adds nothing", async () => {
  assert.equal(await found(join(top, "a")), undefined);
});

test("`..` is taken out both before and after a link", async () => {
  assert.deepEqual(await found("link/../a"), [join(top, "a"), join(top, "vault/a")]);
});

test("spaces and `~/` are also read as Claude Code reads them", async () => {
  assert.ok((await found(" ~/a ")).includes(join(top, "vault/a")));
});

test("the files of a bad path are not known", async () => {
  for (const path of [5, "loop", "a\0b", "a/".repeat(3000)])
    assert.deepEqual(await found(path), []);
  assert.deepEqual(await resolvePaths({ file_path: "a" }, ""), [], "there is no working folder");
});

test("a path is also spelled as on a disk that ignores letter case", async (t) => {
  const given = join(top, "VAULT/Inner/New");
  assert.equal(await found(given), undefined);
  const { lstat } = files;
  t.mock.method(files, "lstat", (path) => lstat(top + path.slice(top.length).toLowerCase()));
  syncBuiltinESMExports();
  try {
    assert.deepEqual(await found(given), [given, join(top, "vault/inner/New")]);
  } finally {
    t.mock.restoreAll();
    syncBuiltinESMExports();
  }
});

test("a write to a file with hard links, and a link in /proc/self, lead to unknown files", async () => {
  writeFileSync(join(top, "vault/kept"), "");
  linkSync(join(top, "vault/kept"), join(top, "twin"));
  assert.deepEqual(await resolvePaths({ file_path: "twin" }, top, top, true), []);
  assert.deepEqual(await found("twin"), [join(top, "twin")]);
  if (process.platform === "linux") assert.deepEqual(await found("/proc/self/cwd/a"), []);
});
