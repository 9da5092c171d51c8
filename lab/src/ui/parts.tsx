/** The components that the views are built from. */

import { Button, caretDownIcon, caretRightIcon, type LabIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import { messageOf, plain } from '../text';
import { report } from './dialogs';
import { Words } from './words';

interface SectionProps {
  title: string;
  count?: number;
  isUrgent?: boolean;
  startsOpen?: boolean;
  /** The content is mounted, and so loads its data, only while the section is open. */
  children: React.ReactNode;
}

export function Section({ title, count, isUrgent, startsOpen = false, children }: SectionProps) {
  const key = `sandbox-kernel-panel:${title}`;
  const [isOpen, setOpen] = React.useState(() => (localStorage.getItem(key) ?? String(startsOpen)) === 'true');
  const toggle = () => {
    localStorage.setItem(key, String(!isOpen));
    setOpen(!isOpen);
  };
  return (
    <section className="sk-Section" aria-label={title}>
      <h3>
        <button type="button" className="sk-Section-title" aria-expanded={isOpen} onClick={toggle}>
          <Icon icon={isOpen ? caretDownIcon : caretRightIcon} />
          {title}
          {!!count && <span className={`sk-count ${isUrgent ? 'sk-mod-urgent' : ''}`}>{count}</span>}
        </button>
      </h3>
      {isOpen && <div className="sk-Section-body">{children}</div>}
    </section>
  );
}

export function Icon({ icon }: { icon: LabIcon }) {
  return <icon.react tag="span" className="sk-icon" />;
}

interface ActionProps {
  /** The button's name for screen readers, its tooltip, and the title of its error. */
  label: string;
  run: () => unknown;
  icon?: LabIcon;
  look?: 'accent' | 'link';
  isDisabled?: boolean;
  isExpanded?: boolean;
  children?: React.ReactNode;
}

/** A button that is busy until its work is done. If it is removed, the focus moves to its section's title. */
export function Action({ label, run, icon, look, isDisabled, isExpanded, children }: ActionProps) {
  const [isBusy, setBusy] = React.useState(false);
  const holder = React.useRef<HTMLSpanElement>(null);
  React.useLayoutEffect(() => {
    const node = holder.current;
    return () => {
      if (node?.contains(document.activeElement)) {
        node.closest('.sk-Section')?.querySelector<HTMLElement>('.sk-Section-title')?.focus({ preventScroll: true });
      }
    };
  }, []);
  const onClick = async () => {
    if (!isBusy && !isDisabled) {
      setBusy(true);
      await new Promise(resolve => resolve(run())).catch(
        report(`Could not ${label[0]!.toLowerCase()}${label.slice(1)}`),
      );
      setBusy(false);
    }
  };
  return (
    <span className="sk-Action" ref={holder}>
      <Button
        type="button"
        className={`sk-Button sk-mod-${look ?? (children ? 'plain' : 'icon')}`}
        title={label}
        aria-label={label}
        aria-busy={isBusy}
        aria-disabled={isBusy || isDisabled}
        aria-expanded={isExpanded}
        onClick={() => void onClick()}
      >
        {icon && <Icon icon={icon} />}
        {children}
      </Button>
    </span>
  );
}

interface RowProps {
  icon?: LabIcon;
  /** A string is treated as a guest's text, and escaped. */
  name: React.ReactNode;
  detail?: string;
  /** Short content on the same line as the name. */
  aside?: React.ReactNode;
  isCurrent?: boolean;
  below?: React.ReactNode;
  children?: React.ReactNode;
}

export function Row({ icon, name, detail, aside, isCurrent, below, children }: RowProps) {
  return (
    <li className="sk-Row" aria-current={isCurrent}>
      <div className="sk-Row-line">
        {icon && <Icon icon={icon} />}
        <div className="sk-Row-text">
          <div className="sk-Row-name">{typeof name === 'string' ? plain(name) : name}</div>
          {detail && (
            <div className="sk-Row-detail" title={plain(detail)}>
              {plain(detail)}
            </div>
          )}
        </div>
        {aside && <span className="sk-Row-aside">{aside}</span>}
        {children}
      </div>
      {below}
    </li>
  );
}

export function List({ empty, children }: { empty?: string; children: React.ReactNode }) {
  const hasRows = React.Children.toArray(children).length > 0;
  return hasRows ? <ul className="sk-List">{children}</ul> : empty ? <Note>{empty}</Note> : null;
}

export function Tag({ tone, children }: { tone?: 'good' | 'warn' | 'bad'; children: string }) {
  return (
    <span className="sk-Tag" data-tone={tone}>
      {children}
    </span>
  );
}

export function Note({ children }: { children: React.ReactNode }) {
  return <p className="sk-Note">{children}</p>;
}

export function Problem({ text }: { text: string | undefined }) {
  return text ? (
    <p className="sk-Problem" role="alert">
      <Words text={text} />
    </p>
  ) : null;
}

interface EntryProps {
  label: string;
  placeholder: string;
  verb: string;
  takesFocus?: boolean;
  /** The labels of checkboxes, by name. */
  options?: Record<string, string>;
  submit: (text: string, chosen: Record<string, boolean>) => Promise<unknown>;
}

/** A one-line form. Text that is refused stays in the field, with the error below it. */
export function Entry({ label, placeholder, verb, takesFocus, options = {}, submit }: EntryProps) {
  const [text, setText] = React.useState('');
  const [chosen, setChosen] = React.useState<Record<string, boolean>>({});
  const [problem, setProblem] = React.useState('');
  const [isBusy, setBusy] = React.useState(false);
  const onSubmit = (event: React.FormEvent) => {
    event.preventDefault();
    if (!isBusy && text.trim()) {
      setBusy(true);
      setProblem('');
      submit(text.trim(), chosen)
        .then(() => setText(now => (now === text ? '' : now)))
        .catch(error => setProblem(messageOf(error)))
        .finally(() => setBusy(false));
    }
  };
  return (
    <form className="sk-Entry" onSubmit={onSubmit}>
      <div className="sk-Entry-line">
        <input
          aria-label={label}
          aria-invalid={!!problem}
          placeholder={placeholder}
          autoFocus={takesFocus}
          spellCheck={false}
          value={text}
          onChange={event => {
            setText(event.target.value);
            setProblem('');
          }}
        />
        <Button type="submit" className="sk-Button sk-mod-plain" aria-busy={isBusy} aria-disabled={isBusy}>
          {verb}
        </Button>
      </div>
      {Object.entries(options).map(([name, words]) => (
        <label key={name}>
          <input type="checkbox" onChange={event => setChosen({ ...chosen, [name]: event.target.checked })} />
          {words}
        </label>
      ))}
      <Problem text={problem} />
    </form>
  );
}
