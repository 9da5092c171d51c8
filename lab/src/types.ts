/** The parts of the REST replies that the panel reads. `api/sandbox/openapi.json` has them whole. */

export interface Mounted {
  source: string;
  target: string;
  mode: string;
}

export interface Status {
  id: string;
  name: string;
  title: string;
  kernel_id: string | null;
  agent: string | null;
  parent: string | null;
  state: 'starting' | 'running' | 'stopped' | 'destroyed';
  expires: number | null;
  idle_timeout: number | null;
  message: string | null;
  profile: string;
  engine: string;
  image: string;
  workspace: string;
  workspace_mode: string;
  cwd: string;
  mounts: Mounted[];
  volumes: Mounted[];
  snapshot: string | null;
  locked: boolean;
  notes: string[];
  settings_error: string | null;
  kept: boolean;
  workspace_kept: boolean;
}

/** This type and the next come from the panel's private routes. */
export interface StartFailure {
  attempt: string;
  message: string;
  hint: string;
}

export interface NotebookRecord {
  kernel: string | null;
  has_run_sandboxed: boolean;
  file: string;
}

export interface Stats {
  state: Status['state'];
  cpu_percent: number;
  cpus: number;
  memory: number;
  memory_limit: number;
  disk: number;
  disk_limit: number;
  best_effort: string[];
}

export interface Waiting {
  rule: string;
  reason: string;
  expires: number;
  held: number;
}

export interface NetStatus {
  locked: boolean;
  allowed: string[];
  presets: Record<string, string[]>;
  granted_for_folder: string[];
  granted: string[];
  granted_once: string[];
  for_secrets: string[];
  denied: string[];
  revoked: string[];
  requests: Waiting[];
  blocked: string[];
  download_only: string[];
}

export interface Key {
  name: string;
  file: string;
  state: 'known' | 'bound' | 'revealed' | 'masked';
  hosts: string[];
  blocked: string[];
  can_bind: boolean;
}

export interface Secrets {
  keys: Key[];
  hidden: string[];
  notes: string[];
}

export interface LogEntry {
  cell: number | null;
  cell_id: string | null;
  host: string;
  port: number | null;
  decision: 'allowed' | 'blocked' | 'failed' | 'withheld';
  reason: string;
  count: number;
  sent: number;
  received: number;
  secrets: string[];
}

export interface Entry {
  path: string;
  kind: 'file' | 'folder' | 'link' | 'other';
  size: number;
  modified: number;
  target: string | null;
}

export interface Change {
  path: string;
  kind: 'added' | 'modified' | 'deleted';
  conflict: boolean;
  held: string | null;
}

export interface Diff {
  folder: string;
  changes: Change[];
  patch: string;
  token: string;
  paths: string[];
}

export interface Settled {
  done: Change[];
  left: Change[];
  saved: string | null;
}

export interface Snapshot {
  id: string;
  name: string;
  created: number;
  size: number;
  workspace: boolean;
  variables: string[] | null;
  unsaved: Record<string, string>;
  used_by: string[];
}

export interface RestorePreview {
  folder: string;
  deleted: string[];
  overwritten: string[];
  added: string[];
  counts: Record<'deleted' | 'overwritten' | 'added', number>;
  token: string;
}

export interface Restored {
  saved: string | null;
  left: string[];
  preview: RestorePreview | null;
}

export interface Run {
  id: number;
  kind: 'exec' | 'job' | 'shell' | 'code';
  name: string | null;
  command: string;
  state: 'running' | 'exited' | 'killed' | 'timed out' | 'lost';
  exit_code: number | null;
  cause: string | null;
  message: string | null;
}

export interface Preview {
  id: string;
  port: number;
  public: boolean;
  url: string | null;
  notes: string[];
}

export interface Ports {
  listening: { port: number; command: string }[];
  previews: Preview[];
  exposed: { port: number; host_port: number; open: number; total: number }[];
}
