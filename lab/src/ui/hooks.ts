import * as React from 'react';

import { hasReason } from '../api';
import { coalesced } from '../coalesce';
import type { Happening, Model } from '../model';
import { messageOf } from '../text';

export const Surroundings = React.createContext<{ model: Model; isSeen: boolean }>(null!);

export function useModel(): Model {
  return React.useContext(Surroundings).model;
}

interface When {
  /** The kinds of the sandbox's events after which to load again. */
  after: string[];
  /** For what changes with no event. Such a call must not count as use of the sandbox. */
  everyMs?: number;
  /** What else the answer depends on. */
  key?: string;
}

interface Loaded<T> {
  data?: T;
  problem?: string;
  reload: () => void;
}

/** Loads nothing while nobody can see the panel. */
export function useLoaded<T>(sandbox: string, load: () => Promise<T>, { after, everyMs, key }: When): Loaded<T> {
  const { model, isSeen } = React.useContext(Surroundings);
  const [state, setState] = React.useState<{ data?: T; problem?: string; key?: string }>({});
  const latest = React.useRef({ load, after, reload: () => {} });
  React.useEffect(() => {
    Object.assign(latest.current, { load, after });
  });
  React.useEffect(() => {
    let isWanted = isSeen;
    const reload = coalesced(async () => {
      if (!isWanted || !model.find(sandbox)) {
        return;
      }
      const found = await latest.current.load().then(
        data => ({ data }),
        (error: unknown) => {
          if (hasReason(error, 'not_found')) {
            model.readList();
          }
          return { problem: messageOf(error) };
        },
      );
      if (isWanted) {
        setState({ ...found, key });
      }
    });
    const onEvent = (_: Model, event: Happening) =>
      event.sandbox === sandbox && latest.current.after.includes(event.kind) && reload();
    const timer = isSeen && everyMs ? setInterval(reload, everyMs) : undefined;
    model.happened.connect(onEvent);
    model.outdated.connect(reload);
    latest.current.reload = reload;
    reload();
    return () => {
      isWanted = false;
      clearInterval(timer);
      model.happened.disconnect(onEvent);
      model.outdated.disconnect(reload);
    };
  }, [model, isSeen, sandbox, everyMs, key]);
  return { ...(state.key === key ? state : {}), reload: () => latest.current.reload() };
}
