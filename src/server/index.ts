export type { OwnerOf } from "./access";
export { createHandler, type HandlerOptions } from "./handler";
