import * as React from 'react';

import { hasReason } from '../api';
import { coalesced } from '../coalesce';
import type { SandboxEvent, Model } from '../model';
import { messageOf } from '../text';

export const PanelContext = React.createContext<{ model: Model; isPanelVisible: boolean }>(null!);

export function useModel(): Model {
  return React.useContext(PanelContext).model;
}

interface ReloadOptions {
  /** The kinds of event that cause a reload. */
  after: string[];
  /** A polling interval, for data that changes with no event. The call must not count as use of the sandbox. */
  everyMs?: number;
  /** The data is reloaded when this changes. */
  key?: string;
}

interface Loaded<T> {
  data?: T;
  problem?: string;
  reload: () => void;
}

/** Loads a view's data and keeps it current. Nothing is loaded while the panel is hidden. */
export function useLoaded<T>(
  sandbox: string,
  load: () => Promise<T>,
  { after, everyMs, key }: ReloadOptions,
): Loaded<T> {
  const { model, isPanelVisible } = React.useContext(PanelContext);
  const [state, setState] = React.useState<{ data?: T; problem?: string; key?: string }>({});
  const latest = React.useRef({ load, after, reload: () => {} });
  React.useEffect(() => {
    Object.assign(latest.current, { load, after });
  });
  React.useEffect(() => {
    let isActive = isPanelVisible;
    const reload = coalesced(async () => {
      if (!isActive || !model.find(sandbox)) {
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
      if (isActive) {
        setState({ ...found, key });
      }
    });
    const onEvent = (_: Model, event: SandboxEvent) =>
      event.sandbox === sandbox && latest.current.after.includes(event.kind) && reload();
    const timer = isPanelVisible && everyMs ? setInterval(reload, everyMs) : undefined;
    model.eventReceived.connect(onEvent);
    model.outdated.connect(reload);
    latest.current.reload = reload;
    reload();
    return () => {
      isActive = false;
      clearInterval(timer);
      model.eventReceived.disconnect(onEvent);
      model.outdated.disconnect(reload);
    };
  }, [model, isPanelVisible, sandbox, everyMs, key]);
  return { ...(state.key === key ? state : {}), reload: () => latest.current.reload() };
}
