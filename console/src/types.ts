/** The parts of the gateway's answers that the console reads. /openapi.json has them in full. */

export type Json = unknown;

export interface Schema {
  $ref?: string;
  $defs?: Record<string, Schema>;
  type?: string | string[];
  title?: string;
  description?: string;
  format?: string;
  default?: Json;
  const?: Json;
  enum?: Json[];
  anyOf?: Schema[];
  oneOf?: Schema[];
  properties?: Record<string, Schema>;
  required?: string[];
  items?: Schema | boolean;
  prefixItems?: Schema[];
  "x-core"?: { tz_constraint?: string };
  minimum?: number;
  maximum?: number;
  exclusiveMinimum?: number;
  exclusiveMaximum?: number;
}

export interface Me {
  name: string;
  roles: string[];
}

export interface Agent {
  name: string;
  owner: string;
  kind: string;
  description: string;
  input: string;
  gathers: string[];
  outputs: string[];
  emits: string[];
  fallbacks: string[];
  calls: string[];
  subscribed: boolean;
  retired: boolean;
  replicas: number;
  backlog: number;
  breaker: "open" | "closed" | null;
  next_trial: string | null;
}

export interface RunEvent {
  id: string;
  type: string;
  version: number;
  agent: string | null;
  time: string;
  data: Json;
}

export interface Moment {
  what: string;
  time: string;
  code: string | null;
  reason: string | null;
  note: string | null;
  to: string | null;
  escalation: string | null;
  action: string | null;
  by: string | null;
}

export interface Usage {
  requests: number;
  input_tokens: number;
  output_tokens: number;
  cost: number | null;
  models: string[];
}

export interface Call {
  id: string;
  agent: string;
  kind: string;
  node: string | null;
  round: number | null;
  status: string;
  code: string | null;
  history: Moment[];
}

export interface Visit {
  node: string;
  round: number;
  status: string;
  code: string | null;
  edges: { to: string; taken: boolean; why: string }[];
}

export interface Step {
  id: string;
  agent: string;
  status: string;
  input: string;
  output: string | null;
  events: string[];
  gathered: string[];
  started: string;
  duration: number;
  attempts: number;
  answered_by: string | null;
  history: Moment[];
  calls: Call[];
  tool_calls: { tool: string; arguments: Json; result: string | null; error: string | null }[];
  path: Visit[];
  usage: Usage | null;
  code: string | null;
  reason: string | null;
  detail: Record<string, Json> | null;
  undoes: string | null;
  node: string | null;
  behind: string | null;
  absorbed: boolean;
  replicas: number | null;
  wait: string | null;
  waits_for: string[];
  deadline: string | null;
}

export interface RunSummary {
  run_id: string;
  type: string;
  status: string;
  started: string;
  duration: number;
  waiting_on: string[];
  codes: string[];
}

export interface Run extends RunSummary {
  metadata: Record<string, Json>;
  published_by: string | null;
  trace_id: string | null;
  cancellation: Moment | null;
  usage: Usage | null;
  steps: Step[];
  events: RunEvent[];
}

export interface Spoken {
  agent: string;
  step: string;
  text: string;
}

export interface StepDetail {
  parts: {
    id: string;
    agent: string;
    kind: string;
    node: string | null;
    round: number | null;
    index: number | null;
    status: string;
    inputs: RunEvent[];
    outputs: RunEvent[];
  }[];
  said: Spoken[];
}

/** A path lists the keys and indexes that lead to a field. */
export type Path = (string | number)[];

export interface FieldProblem {
  path: Path;
  kind: string;
  message: string;
  expected: string | number | null;
}

export interface Escalation {
  id: string;
  run_id: string;
  agent: string;
  to: string;
  code: string;
  reason: string;
  question: string;
  detail: Record<string, Json>;
  note: string | null;
  input_type: string;
  input: Json;
  gathered: Record<string, Json[]>;
  outputs: Record<string, Schema>;
  may_return_none: boolean;
  is_an_undo: boolean;
  since: string;
  expires: string | null;
}

export interface Party {
  agent: string;
  team: string | null;
}

export interface Version {
  version: number;
  writers: Party[];
  readers: Party[];
  changes: string[] | null;
  sunset: string | null;
  json_schema: Schema;
  fields: Record<string, string>;
  differences: { path: string; before: string | null; after: string | null }[];
  converters: { agent: string; from_version: number }[];
}

export interface EventType {
  type: string;
  owner: string | null;
  current: number;
  versions: Version[];
}
