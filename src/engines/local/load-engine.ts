import { type Checked, expectInteger, readOptions } from "../../core/checks";
import { KvchatError, throwIfAborted } from "../../core/errors";
import { SPARE_SEQUENCES } from "../../kv/cells";
import { fingerprinter } from "../../kv/fingerprint";
import { memoryOf } from "../../kv/memory";
import { SEGMENT_TOKENS } from "../../kv/prefix-cache";
import { ChatTemplate } from "../../llama/chat-template";
import { Context } from "../../llama/context";
import type { ContextOptions } from "../../llama/context-options";
import { usesGpu } from "../../llama/devices";
import type { Model, ModelOptions } from "../../llama/model";
import { requireGguf } from "../../llama/model-file";
import { MAX_TILE_CELLS, Projector } from "../../llama/projector";
import { openModel, resolveProjector } from "../../models/resolve";
import { HistoryDrafter } from "../../scheduler/history-drafter";
import { ModelDrafter } from "../../scheduler/model-drafter";
import { type Drafter, MAX_GUESSES } from "../../scheduler/speculator";
import { Vision } from "../../scheduler/vision";
import { type EngineOptions, engineOptions } from "./engine-options";
import { LocalEngine } from "./local-engine";

type Settings = Checked<typeof engineOptions>;

const DEFAULT_CONTEXT_SIZE = 4096;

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
    const projector = settings.projector ?? (await resolveProjector(source, { onProgress, signal }));
    if (projector) await requireGguf(projector);
    const fitFor = contextFor(settings, settings.contextSize ?? DEFAULT_CONTEXT_SIZE, projector);
    const model = await load(source, { gpuLayers, adapters, fitFor });
    const fingerprint = await fingerprinter(model, kvType, projector || undefined);
    const template = await ChatTemplate.load(model, settings.chatTemplate);
    const trained = model.info.trainedContextSize;
    const { contextSize = Math.min(DEFAULT_CONTEXT_SIZE, trained) } = settings;
    expectInteger(contextSize, "contextSize", 8, trained);
    const context = await Context.create(model, contextFor(settings, contextSize, projector));
    loaded.push(context);
    const vision = projector
      ? new Vision(() => Projector.load(projector, context, usesGpu(gpu, gpuLayers)))
      : undefined;
    if (vision) loaded.push(vision);
    // One that was found unasked is not loaded until an image comes.
    if (settings.projector) await vision?.projector;

    const memory = memoryOf(model.info, context);
    const rewinds = memory.takesBackGuesses;
    if (draftSource !== undefined && !rewinds)
      throw new KvchatError("UNSUPPORTED", "A model with recurrent layers cannot use a draft model");
    let drafter: Drafter | undefined = speculation === true && rewinds ? new HistoryDrafter() : undefined;
    if (draftSource !== undefined)
      drafter = await ModelDrafter.create(await load(draftSource, { fitFor }), model, context);
    if (drafter) loaded.push(drafter);

    const blobs = store && { store, fingerprint: await fingerprint() };
    throwIfAborted(signal, "Loading the model");
    const parts = { model, context, memory, template, drafter, vision, blobs, fingerprint };
    const engine = new LocalEngine({ ...parts, contextSize, maxQueue, memoryBytes });
    await engine.probeTemplate();
    return engine;
  } catch (error) {
    for (const part of loaded.reverse()) await part.dispose();
    throw error;
  }
}

function contextFor(
  { parallel, poolSize, threads, kvType }: Settings,
  contextSize: number,
  projector?: string | false,
): ContextOptions {
  const sequences = (parallel ?? 4) + SPARE_SEQUENCES;
  const size = expectInteger(poolSize ?? contextSize * (parallel ?? 1), "poolSize", contextSize) + SEGMENT_TOKENS;
  const batchSize = projector ? Math.min(size, MAX_TILE_CELLS) : undefined;
  return { size, sequences, batchSize, maxOutputs: sequences + MAX_GUESSES, threads, kvType };
}
