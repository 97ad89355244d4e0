// What the chat stores, and what it asks of whatever answers it.

export type Attachment = { name: string; text: string } | { name: string; url: string };

export interface Draft {
  text: string;
  attachments: Attachment[];
}

export interface Token {
  text: string;
  probability: number;
  rivals: [text: string, probability: number][];
}

/** How an answer ended. The last three are the limits that can cut one short. */
export type Ending = "done" | "stopped" | "failed" | "refused" | "context" | "max_tokens" | "ceiling";

/** A question and its answer. Turns with the same parent are versions of each other. */
export interface Turn {
  id: string;
  parent: string | null;
  created: number;
  question: Draft;
  /** How many of the turns before it the model was not shown. */
  leftOut: number;
  answer: string;
  reasoning: string;
  tokens: Token[];
  /** Null until it ends. "refused" is for a prompt that is too long. */
  ending: Ending | null;
  error: string;
  /** The answer is held to a format, and so is not Markdown. */
  isVerbatim: boolean;
  /** The tokens of context that the chat takes up to here, or 0 if that is unknown. */
  used: number;
  facts: string[];
}

export interface Heading {
  id: string;
  title: string;
  updated: number;
  /** A turn on the branch that is shown. */
  chosen: string | null;
  leftOut: number;
}

export interface Saved extends Heading {
  turns: Turn[];
}

export type Part = { type: "text"; text: string } | { type: "image_url"; image_url: { url: string } };

export interface Message {
  role: "system" | "user" | "assistant";
  content: string | Part[];
}

/** `answer`, `reasoning` and `tokens` add to the turn's, and the other fields replace them. */
export type Piece = Partial<Omit<Turn, "id" | "parent" | "created" | "question" | "leftOut">>;

/** Streams an answer. It stops when `signal` aborts, and throws an error whose message suits the reader. */
export type Answerer = (messages: Message[], signal: AbortSignal) => AsyncIterable<Piece>;

export interface Model {
  contextLength: number | null;
  sees: boolean;
}
