// model.json, which api/web/manifest.py writes and describes.

import type { Sampling } from "../shohin.js";

export interface Piece {
  sha256: string;
  bytes: number;
}

type Sizes = "memoryPages" | "context" | "vocabSize" | "stepTokens" | "programLength" | "stateBytes";
type Addresses =
  "team" | "steps" | "program" | "solo" | "ids" | "drawCount" | "pick" | "state" | "checkpoint";

export interface MemoryMap extends Record<Sizes | Addresses, number> {
  stacks: number[];
  threadCounts: number[];
  draw: Record<string, [address: number, kind: "int" | "float"]>;
  adjustments: number[];
}

export interface Language {
  template: string;
  namedTokens: Record<string, string>;
  added: { id: number; content: string; lstrip: boolean; rstrip: boolean }[];
  quoted: string[];
  quotedInReplies: string[];
  bos: number | null;
  padsFirstWord: boolean;
  padsText: boolean;
  longestToken: number;
  stopTokens: number[];
  thinkOpen: number | null;
  thinkClose: number | null;
}

export type Settled = Required<Omit<Sampling, "repeat_last_n">> & { repeat_last_n: number | null };

export interface Manifest {
  version: number;
  name: string;
  map: MemoryMap;
  code: (Piece & { simd: "relaxed" | "plain"; ends: number[] })[];
  image: (Piece & { places: [address: number, size: number][] })[];
  pipeline: object;
  vocabulary: Piece[];
  spellings: Piece;
  language: Language;
  profiles: Record<"thinking" | "otherwise", Settled>;
  ranges: Record<string, { type: string; minimum?: number; exclusiveMinimum?: number; maximum?: number }>;
}

export interface Draw {
  plan: Record<string, number>;
  adjustments: [token: number, divisor: number, shift: number][];
}
