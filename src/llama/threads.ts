import { existsSync, readFileSync } from "node:fs";
import { availableParallelism } from "node:os";
import { posix } from "node:path";
import { addon } from "../../binding/load";

/** Compute threads spin at barriers, so one more than the cores at hand costs far more than one fewer. */
export function defaultThreads(): number {
  const cores = Math.min(addon().physicalCores(), availableParallelism(), cgroupCpuQuota());
  return Math.max(1, Math.floor(cores));
}

/** The tightest quota, in cores, on this process's control groups and their ancestors (v1 or v2). */
export function cgroupCpuQuota(root: string = "/"): number {
  const read = (...parts: string[]): string => {
    const path = posix.join(root, ...parts);
    return existsSync(path) ? readFileSync(path, "utf8") : "";
  };
  let quota = Infinity;
  for (const [, controllers = "", group = ""] of read("proc/self/cgroup").matchAll(/^\d+:([^:]*):(\/.*)$/gm)) {
    if (controllers !== "" && !controllers.split(",").includes("cpu")) continue;
    const names = group.split("/");
    for (let depth = names.length; depth > 0; depth--) {
      const file = (name: string): string => read("sys/fs/cgroup", controllers, ...names.slice(0, depth), name);
      const [limit, period] = controllers
        ? [file("cpu.cfs_quota_us"), file("cpu.cfs_period_us")]
        : file("cpu.max").split(" ");
      if (Number(limit) > 0 && Number(period) > 0) quota = Math.min(quota, Number(limit) / Number(period));
    }
  }
  return quota;
}
