/** Finds the files that a call's paths lead to, so that rules judge a file however it is spelled. */

import { lstat, readdir, readlink } from "node:fs/promises";
import { homedir } from "node:os";
import { isAbsolute, join, parse, resolve, sep } from "node:path";
import { isDeepStrictEqual } from "node:util";
import type { Foreign } from "../patching.js";

export const FILE_TOOLS = ["Read", "Write", "Edit", "MultiEdit", "NotebookEdit"];
/** The arguments that a server takes for paths. */
const PATH_ARGUMENTS = ["file_path", "path", "notebook_path", "include"];
const [MAX_LENGTH, MAX_READINGS, MAX_LINKS] = [4096, 32, 64];
const NOT_A_LINK = ["EINVAL", "ENOENT", "ENOTDIR", "EACCES"];

/**
 * Returns a file tool's `paths`, unless its arguments already spell just those. It never rejects.
 *
 * An empty list says that the files are not known, so that rules which read them block.
 */
export async function resolvePaths(
  input: Foreign,
  cwd: string,
  home?: string,
  writes = false,
): Promise<string[] | undefined> {
  try {
    const spelled = PATH_ARGUMENTS.flatMap((name) => input?.[name] ?? []);
    if (!isAbsolute(cwd) || spelled.length > MAX_READINGS) return [];
    const each = await Promise.all(spelled.map((path) => filesOf(path, cwd, home)));
    const found = [...new Set(each.flat())];
    if (writes && (await Promise.all(found.map(hasOtherNames))).includes(true)) return [];
    return isDeepStrictEqual(found, spelled) ? undefined : found;
  } catch {
    return [];
  }
}

/** Returns whether a file has hard links. It does not tell where they are. */
function hasOtherNames(path: string): Promise<boolean> {
  return lstat(path).then(
    (found) => found.isFile() && found.nlink > 1,
    () => false,
  );
}

/** Lists each file that Claude Code may take a path for. */
async function filesOf(path: string, cwd: string, home?: string): Promise<string[]> {
  const bare = path.trim();
  const spellings = [path, bare];
  if (bare.startsWith("~/")) spellings.push((home || homedir()) + bare.slice(1));
  const readings = new Set(spellings.map((one) => (isAbsolute(one) ? one : cwd + sep + one)));
  for (const reading of readings) {
    if (reading.length > MAX_LENGTH || readings.size > MAX_READINGS) {
      throw new RangeError("the path is too long, or has too many readings");
    }
    // Claude Code may take `..` out before it follows links, and the system does so after.
    const real = await followLinks(reading);
    for (const one of [resolve(reading), real, await asOnDisk(real)]) readings.add(one);
  }
  return [...readings].filter((one) => one === resolve(one));
}

/** Spells a real path as its folders do, where a disk ignores letter case or Unicode form. */
async function asOnDisk(path: string): Promise<string> {
  const folded = (name: string) => name.toUpperCase().toLowerCase().normalize();
  let reached = parse(path).root;
  const exists = (name: string) => lstat(join(reached, name)).then(Boolean, () => false);
  for (let name of path.slice(reached.length).split(sep)) {
    const others = [name.toUpperCase(), folded(name), name.normalize("NFD")];
    const found = await Promise.all(others.filter((one) => one !== name).map(exists));
    if (found.includes(true) && (await exists(name))) {
      const names = await readdir(reached).catch(() => [name]);
      if (!names.includes(name)) name = names.find((one) => folded(one) === folded(name)) ?? name;
    }
    reached = join(reached, name);
  }
  return reached;
}

/** Follows the links in an absolute path. Unlike `realpath`, it needs no file at the end. */
async function followLinks(path: string): Promise<string> {
  let [reached, links] = ["", 0];
  const names: string[] = [];
  const turnTo = (target: string) => {
    const { root } = parse(target);
    reached = root || reached;
    names.unshift(...target.slice(root.length).replaceAll("/", sep).split(sep));
  };
  turnTo(path);
  while (names.length) {
    const next = join(reached, names.shift() as string);
    const target = await readlink(next).catch((error) => {
      if (!NOT_A_LINK.includes(error.code)) throw error;
    });
    if (typeof target !== "string") reached = next;
    else if (next.startsWith(`/proc/${process.pid}/`))
      throw new RangeError("a link is in /proc/self");
    else if (++links <= MAX_LINKS && !target.includes("\ufffd")) turnTo(target);
    else throw new RangeError("the links make a loop, or one is not UTF-8");
  }
  return reached;
}
