import {
  DeleteObjectCommand,
  GetObjectCommand,
  PutObjectCommand,
  paginateListObjectsV2,
  type S3Client,
} from "@aws-sdk/client-s3";
import { expectFunction, is, type Options, optional, readOptions } from "../../core/checks";
import type { BlobInfo, BlobStore } from "./blob-store";

const s3Options = {
  bucket: is.string(),
  /** Default `"kvchat/"`. */
  prefix: optional(is.string(), "kvchat/"),
  /** Default 100 GiB. `Infinity` leaves expiry to the bucket's lifecycle rules, and never lists the whole prefix. */
  maxBytes: optional(is.number(0, Infinity), 100 * 2 ** 30),
};
export interface S3CacheOptions extends Options<typeof s3Options> {}

const DELETE_BATCH = 16;

/**
 * KV segments on S3-compatible storage, so that any machine can resume a conversation warm.
 *
 * @example
 * await loadEngine("model.gguf", { cache: { blobs: s3Cache(new S3Client(), { bucket: "chats" }) } });
 */
export function s3Cache(client: S3Client, options: S3CacheOptions): BlobStore {
  expectFunction(client?.send, "an S3Client's send");
  const { bucket: Bucket, prefix, maxBytes } = readOptions(s3Options, options, "s3Cache's options");
  const at = (key: string): { Bucket: string; Key: string } => ({ Bucket, Key: prefix + key });
  return {
    maxBytes,
    async list(folder, abortSignal, enough) {
      const found: BlobInfo[] = [];
      const input = { Bucket, Prefix: folder === undefined ? prefix : `${prefix}${folder}/` };
      for await (const { Contents = [] } of paginateListObjectsV2({ client, pageSize: enough }, input, {
        abortSignal,
      })) {
        for (const { Key = "", Size = 0, LastModified } of Contents)
          found.push({ key: Key.slice(prefix.length), bytes: Size, modifiedAt: Number(LastModified) });
        if (found.length >= (enough ?? Infinity)) break;
      }
      return found;
    },
    async get(key, abortSignal) {
      return (await client.send(new GetObjectCommand(at(key)), { abortSignal })).Body!.transformToByteArray();
    },
    async put(key, parts, abortSignal) {
      await client.send(new PutObjectCommand({ ...at(key), Body: Buffer.concat(parts) }), { abortSignal });
    },
    async delete(keys, abortSignal) {
      for (let first = 0; first < keys.length; first += DELETE_BATCH) {
        const batch = keys.slice(first, first + DELETE_BATCH);
        await Promise.all(batch.map((key) => client.send(new DeleteObjectCommand(at(key)), { abortSignal })));
      }
    },
  };
}
