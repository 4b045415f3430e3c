import { type Checked, readOptions } from "../../core/checks";
import { hasCode, KvchatError, throwIfAborted } from "../../core/errors";
import { SPARE_SEQUENCES } from "../../kv/cells";
import { fingerprinter } from "../../kv/fingerprint";
import { MAX_SEGMENT_TOKENS, memoryOf } from "../../kv/memory";
import { ChatTemplate } from "../../llama/chat-template";
import { Context } from "../../llama/context";
import type { ContextOptions } from "../../llama/context-options";
import { usesGpu } from "../../llama/devices";
import type { Model, ModelOptions } from "../../llama/model";
import { requireGguf } from "../../llama/model-file";
import { cellBytes, hostBytes, poolNeeds } from "../../llama/pool-size";
import { MAX_TILE_CELLS, Projector } from "../../llama/projector";
import { openModel, resolveFiles } from "../../models/resolve";
import { HistoryDrafter } from "../../scheduler/history-drafter";
import { ModelDrafter } from "../../scheduler/model-drafter";
import { MAX_GUESSES } from "../../scheduler/speculator";
import { Vision } from "../../scheduler/vision";
import { type EngineOptions, engineOptions } from "./engine-options";
import { LocalEngine } from "./local-engine";
import { type PoolPlan, planPools, WINDOW } from "./pool-plan";

type Settings = Checked<typeof engineOptions>;

/** Recurrent layers keep a copy of their whole state for each guess that they may have to take back. */
const RECURRENT_GUESSES = 3;

/**
 * Loads a GGUF file, or `hf:owner/repo[:quant]` from Hugging Face.
 *
 * @example
 * const engine = await loadEngine("model.gguf", { contextSize: 8192 });
 */
export async function loadEngine(source: string, options: EngineOptions = {}): Promise<LocalEngine> {
  const settings = readOptions(engineOptions, options, "the engine options");
  const { gpu, gpuLayers, adapters, mmap, logger, signal, onProgress, speculation, maxQueue, kvType } = settings;
  const { memoryBytes, blobs: store } = settings.cache;
  const draftSource = typeof speculation === "object" ? speculation.draftModel : undefined;

  const loaded: { dispose(): Promise<void> }[] = [];
  const load = async (name: string, own: ModelOptions): Promise<Model> => {
    const model = await openModel(name, { gpu, mmap, logger, signal, ...own }, onProgress);
    loaded.push(model);
    const { generatesText, description } = model.info;
    if (generatesText) return model;
    throw new KvchatError(
      "INVALID_MODEL",
      `${model.shards[0]} is not a chat model: ${description} does not generate text. It may suit loadEmbedder or loadReranker.`,
    );
  };
  try {
    const files = await resolveFiles(source, { onProgress, signal }, settings.projector === undefined);
    const projector = settings.projector ?? files.projector;
    if (projector) await requireGguf(projector);
    const contextOf = (poolSize: number): ContextOptions => contextFor(settings, poolSize, projector);
    // On a GPU, layers come before a pool that nobody has asked for.
    const fitFor = contextOf(settings.poolSize ?? settings.contextSize ?? WINDOW.usual);
    const model = await load(files.model, { gpuLayers, adapters, fitFor });
    const fingerprint = await fingerprinter(model, kvType, projector || undefined);
    const template = await ChatTemplate.load(model, settings.chatTemplate);
    const draft = draftSource === undefined ? undefined : await load(draftSource, {});
    const { context, plan } = await createPool(model, planPools(model, settings, contextOf), contextOf);
    loaded.push(context);
    const vision = projector
      ? new Vision(() => Projector.load(projector, context, usesGpu(gpu, gpuLayers)))
      : undefined;
    if (vision) loaded.push(vision);
    // One that was found unasked is not loaded until an image comes.
    if (settings.projector) await vision?.projector;

    const memory = memoryOf(model.info, context, cellBytes(model, kvType));
    if (draft && memory.maxGuesses === 0)
      throw new KvchatError("UNSUPPORTED", "This model's recurrent layers cannot take back a draft model's guesses");
    const byModel = draft && (await ModelDrafter.create(draft, model, context));
    const drafter = speculation && memory.maxGuesses > 0 ? new HistoryDrafter(byModel) : undefined;
    if (drafter) loaded.push(drafter);

    const blobs = store && { store, fingerprint: await fingerprint() };
    throwIfAborted(signal, "Loading the model");
    const parts = { model, context, memory, template, drafter, vision, blobs, fingerprint };
    const poolBytes = hostBytes(poolNeeds(model, contextOf(plan.poolSize)));
    const engine = new LocalEngine({ ...parts, ...plan, poolBytes, maxQueue, memoryBytes });
    await engine.probeTemplate();
    return engine;
  } catch (error) {
    for (const part of loaded.reverse()) await part.dispose();
    throw error;
  }
}

async function createPool(
  model: Model,
  plans: readonly PoolPlan[],
  contextOf: (poolSize: number) => ContextOptions,
): Promise<{ context: Context; plan: PoolPlan }> {
  let refusal: unknown;
  for (const plan of plans) {
    try {
      return { plan, context: await Context.create(model, contextOf(plan.poolSize)) };
    } catch (error) {
      if (!hasCode(error, "OUT_OF_MEMORY")) throw error;
      refusal = error;
    }
  }
  throw refusal;
}

function contextFor(
  { parallel, speculation, threads, kvType }: Settings,
  poolSize: number,
  projector?: string | false,
): ContextOptions {
  const [size, sequences] = [poolSize + MAX_SEGMENT_TOKENS, parallel + SPARE_SEQUENCES];
  const batchSize = projector ? Math.min(size, MAX_TILE_CELLS) : undefined;
  const rollback = speculation ? RECURRENT_GUESSES : 0;
  return { size, sequences, batchSize, maxOutputs: sequences + MAX_GUESSES, rollback, threads, kvType };
}
