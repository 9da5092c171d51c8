/** The section that lists the sandbox's servers, with their previews and exposed ports. */

import { Clipboard, Notification } from '@jupyterlab/apputils';
import { closeIcon, copyIcon, launchIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import { openUrl } from '../preview-url';
import { plain } from '../text';
import type { Ports, Preview, Status } from '../types';
import { confirm } from '../ui/dialogs';
import { useLoaded, useModel } from '../ui/hooks';
import { Action, Icon, List, Problem, Row, Section } from '../ui/parts';

export function PortList({ sandbox }: { sandbox: Status }) {
  return (
    <Section title="Ports">
      <PortRows sandbox={sandbox} />
    </Section>
  );
}

function PortRows({ sandbox }: { sandbox: Status }) {
  const { id } = sandbox;
  const model = useModel();
  const api = model.api.of(id);
  // A server that begins to listen has no event.
  const { data, problem, reload } = useLoaded(id, () => api.get<Ports>('ports'), {
    after: ['previewed', 'exposed', 'executed', 'job-ended', 'reset', 'restored'],
    everyMs: 3000,
  });
  const { listening = [], previews = [], exposed = [] } = data ?? {};
  const ports = [...new Set([...listening, ...previews, ...exposed].map(({ port }) => port))].sort((a, b) => a - b);
  const share = async (port: number) => {
    const body = 'Whoever gets the link can use this server, with no login, until you end its previews.';
    if (
      await confirm({
        title: `Make a public link to port ${port} of “${model.labelOf(sandbox)}”?`,
        body,
        verb: 'Make Link',
      })
    ) {
      await api.post('previews', { port, public: true }).finally(reload);
    }
  };
  return (
    <>
      <Problem text={problem} />
      <List empty={data && 'No server is listening in the sandbox.'}>
        {ports.map(port => {
          const own = previews.filter(preview => preview.port === port);
          const raw = exposed.find(one => one.port === port);
          const listener = listening.find(one => one.port === port);
          return (
            <Row
              key={port}
              name={<strong>{port}</strong>}
              detail={listener ? listener.command : 'Nothing is listening'}
              below={
                <>
                  <List>
                    {own.map(preview => (
                      <Link
                        key={preview.id}
                        preview={preview}
                        end={() => api.delete(`previews/${port}`).finally(reload)}
                      />
                    ))}
                    {raw && (
                      <Row name={`127.0.0.1:${raw.host_port}`} aside={`${raw.open} open, ${raw.total} in all`}>
                        <Action
                          label={`Stop exposing port ${port}`}
                          icon={closeIcon}
                          run={() => api.delete(`exposed/${port}`).finally(reload)}
                        />
                      </Row>
                    )}
                  </List>
                  <div className="sk-Buttons">
                    {!own.some(preview => !preview.public) && (
                      <Action
                        label={`Preview port ${port}`}
                        look="accent"
                        run={() => api.post('previews', { port }).finally(reload)}
                      >
                        Preview
                      </Action>
                    )}
                    {!raw && (
                      <Action
                        label={`Expose port ${port} on the server's loopback`}
                        run={() => api.post('exposed', { port }).finally(reload)}
                      >
                        Expose
                      </Action>
                    )}
                    {!own.some(preview => preview.public) && (
                      <Action label={`Share port ${port} by a public link`} run={() => share(port)}>
                        Share…
                      </Action>
                    )}
                  </div>
                </>
              }
            />
          );
        })}
      </List>
    </>
  );
}

function Link({ preview: { id, port, url, notes, public: isPublic }, end }: { preview: Preview; end: () => unknown }) {
  const { baseUrl } = useModel().api.settings;
  const copy = (link: string) => {
    Clipboard.copyToSystem(link);
    Notification.info('Copied. Whoever has this link can open the preview.', { autoClose: 4000 });
  };
  return (
    <Row
      name={
        <a className="sk-Link" href={openUrl(baseUrl, id)} target="_blank" rel="noopener noreferrer">
          {isPublic ? 'Open the public preview' : 'Open the preview'}
          <Icon icon={launchIcon} />
        </a>
      }
      below={notes.map((note, index) => (
        <div key={index} className="sk-Row-more">
          {plain(note)}
        </div>
      ))}
    >
      {url && <Action label={`Copy the link to port ${port}`} icon={copyIcon} run={() => copy(url)} />}
      <Action label={`End the previews of port ${port}`} icon={closeIcon} run={end} />
    </Row>
  );
}
