// The types of shohin.js.

export interface Message {
  role: "system" | "user" | "assistant";
  content: string;
}

export interface LoadOptions {
  /** At most this many. There is only one in a page that cannot share memory. */
  threads?: number;
  /** Told how many of the weights' bytes have arrived. */
  onProgress?: (done: number, total: number) => void;
}

/** As in Shohin's library and server. One that is left out takes the model's own value. */
export interface Sampling {
  temperature?: number;
  top_k?: number;
  top_p?: number;
  min_p?: number;
  repetition_penalty?: number;
  presence_penalty?: number;
  frequency_penalty?: number;
  repeat_last_n?: number;
}

export interface ChatOptions extends Sampling {
  seed?: number;
  max_tokens?: number;
  /** The answer ends before the first of these. */
  stop?: string[];
  /** For the chat template, such as `enable_thinking`. */
  variables?: Record<string, unknown>;
  signal?: AbortSignal;
}

export interface End {
  reason: "stop" | "max_tokens" | "context";
  promptTokens: number;
  /** Of the prompt's, those that the last chat had computed. */
  cachedTokens: number;
  completionTokens: number;
  reasoningTokens: number;
  /** Until the first token, and from then on. */
  promptSeconds: number;
  answerSeconds: number;
}

/** What a token adds. The last has an `end`. */
export interface Delta {
  text: string;
  reasoning: string;
  end?: End;
}

export interface Facts {
  name: string;
  contextLength: number;
  threads: number;
  simd: "relaxed" | "plain";
  /** Whether this browser has stored all of the model. */
  isStored: boolean;
}

export interface Model extends Facts {
  /** Chats take turns. One that does not fit throws an error named "ContextError". */
  chat(messages: Message[], options?: ChatOptions): AsyncGenerator<Delta, void>;
  /** Ends the threads, and frees the memory. */
  close(): void;
}

/** Loads the model that lies beside this module. */
export function load(options?: LoadOptions): Promise<Model>;
