#!/usr/bin/env tsx
// prebuildify has no cmake-js backend, so it runs this in place of node-gyp, in its own folder.
import { join } from "node:path";
import { compileAddon } from "../src/llama/build/compile";
import { root } from "./shell";

compileAddon(root, join(process.cwd(), "build"), JSON.parse(process.env.KVCHAT_CMAKE_SETTINGS!));
