"use strict";(self.rspackChunksandbox_kernel_panel=self.rspackChunksandbox_kernel_panel||[]).push([[0],{28(o,e,r){var t=r(29),n=r.n(t),a=r(30),i=r.n(a),s=r(31),p=r(32),l=r(33),d=r(34),c=i()(n());c.i(s.A),c.i(p.A),c.i(l.A),c.i(d.A),c.push([o.id,`
`,""]),r.d(e,{},{A:c})},34(o,e,r){var t=r(29),n=r.n(t),a=r(30),i=(r.n(a))()(n());i.push([o.id,`/* The badge in a notebook's toolbar, and a preview under its cell. */

.jp-Toolbar > .jp-Toolbar-item.sk-BadgeItem {
  align-items: center;
}

.sk-Badge {
  --sk-tone: var(--jp-ui-font-color2);

  display: flex;
  gap: 4px;
  align-items: center;
  height: 22px;
  margin: 0 4px;
  padding: 0 8px 0 5px;
  border: 0;
  border-radius: 11px;
  background: color-mix(in srgb, var(--sk-tone) 14%, transparent);
  color: color-mix(in srgb, var(--sk-tone) 55%, var(--jp-ui-font-color0));
  font: inherit;
  font-size: calc(var(--jp-ui-font-size1) - 1px);
  white-space: nowrap;
  cursor: pointer;
}

.sk-Badge:hover {
  background: color-mix(in srgb, var(--sk-tone) 24%, transparent);
}

.sk-Badge[data-state='on'] {
  --sk-tone: var(--jp-success-color1);
}

.sk-Badge[data-state='off'] {
  --sk-tone: var(--jp-warn-color1);
}

.sk-Badge[data-state='failed'] {
  --sk-tone: var(--jp-error-color1);
}

.sk-Badge .jp-icon3[fill] {
  fill: currentcolor;
}

.sk-Badge-profile {
  max-width: 12em;
  overflow: hidden;
  text-overflow: ellipsis;
}

.sk-Badge-profile::before {
  content: '\xb7 ';
}

.sk-Badge .sk-count {
  margin-right: -5px;
}

.sk-Preview {
  overflow: hidden;
  border: var(--jp-border-width) solid var(--jp-border-color1);
  border-radius: var(--jp-border-radius);
  color: var(--jp-ui-font-color1);
  font-size: var(--jp-ui-font-size1);
}

.sk-Preview-head {
  display: flex;
  gap: 8px;
  align-items: center;
  min-height: 28px;
  padding: 0 8px;
  border-bottom: var(--jp-border-width) solid var(--jp-border-color2);
  background: var(--jp-cell-editor-background);
}

.sk-Preview-title {
  flex: 1;
}

.sk-Preview iframe {
  display: block;
  width: 100%;
  border: 0;
  background: #fff;
}

.sk-Preview-grip {
  display: grid;
  place-content: center;
  height: 9px;
  border-top: var(--jp-border-width) solid var(--jp-border-color2);
  background: var(--jp-cell-editor-background);
  cursor: ns-resize;
  touch-action: none;
}

.sk-Preview-grip::before {
  width: 32px;
  height: 3px;
  border-radius: 2px;
  background: var(--jp-border-color1);
  content: '';
}

.sk-Preview-held {
  display: flex;
  align-items: center;
  justify-content: space-between;
  padding: 8px 8px 8px 0;
}
`,""]),r.d(e,{},{A:i})},32(o,e,r){var t=r(29),n=r.n(t),a=r(30),i=(r.n(a))()(n());i.push([o.id,`.sk-Panel {
  display: flex;
  flex-direction: column;
  height: 100%;
  outline: none;
  background: var(--jp-layout-color1);
  color: var(--jp-ui-font-color1);
  font-size: var(--jp-ui-font-size1);
}

/* Notebook's sidebar takes no notice of what it holds. */
.jp-LabShell .sk-Panel,
[data-notebook] #jp-right-stack {
  min-width: 290px !important;
}

.sk-Panel-body {
  flex: 1;
  min-height: 0;
  overflow: hidden auto;

  /* Lab's notifications lie over the end of it. */
  padding-bottom: 110px;
}

.sk-Header {
  display: flex;
  flex: none;
  gap: 2px;
  align-items: center;
  padding: 3px 8px 3px 12px;
  border-bottom: var(--jp-border-width) solid var(--jp-border-color2);
}

.sk-Header h2 {
  flex: 1;
  margin: 0;
  font-size: var(--jp-ui-font-size0);
  font-weight: 600;
  letter-spacing: 1px;
  text-transform: uppercase;
}

.sk-Summary {
  padding: 10px 12px;
}

.sk-Summary :is(.sk-Note, .sk-Problem) {
  margin: 4px 0;
}

.sk-Summary-name {
  display: flex;
  gap: 8px;
  align-items: center;
  justify-content: space-between;
}

.sk-Summary-name strong {
  overflow: hidden;
  font-size: var(--jp-ui-font-size2);
  font-weight: 600;
  text-overflow: ellipsis;
  white-space: nowrap;
}

.sk-Summary-facts,
.sk-Summary-notes,
.sk-Meter,
.sk-Trail {
  font-size: calc(var(--jp-ui-font-size1) - 1px);
}

.sk-Summary-facts {
  margin: 2px 0 8px;
  color: var(--jp-ui-font-color2);
  overflow-wrap: anywhere;
}

.sk-Summary-notes {
  margin-top: 6px;
  color: var(--jp-ui-font-color2);
  overflow-wrap: anywhere;
}

.sk-Summary-notes summary {
  cursor: pointer;
}

.sk-Summary-notes p {
  margin: 4px 0 0;
}

.sk-Meter {
  display: grid;
  grid-template-columns: 4em 1fr 9.5em;
  gap: 6px;
  align-items: center;
  height: 20px;
}

.sk-Meter-bar {
  height: 6px;
  overflow: hidden;
  border-radius: 3px;
  background: var(--jp-layout-color2);
}

.sk-Meter-bar > div {
  min-width: 2px;
  height: 100%;
  background: var(--jp-brand-color1);
  transition: width 0.3s;
}

.sk-Meter[data-near='true'] .sk-Meter-bar > div {
  background: var(--jp-error-color1);
}

.sk-Meter-words {
  color: var(--jp-ui-font-color2);
  font-variant-numeric: tabular-nums;
  text-align: end;
  white-space: nowrap;
}

.sk-Section {
  border-top: var(--jp-border-width) solid var(--jp-border-color2);
}

.sk-Section:last-child {
  border-bottom: var(--jp-border-width) solid var(--jp-border-color2);
}

.sk-Section h3 {
  margin: 0;
  font: inherit;
}

.sk-Section h4 {
  margin: 4px 12px 0;
  font: inherit;
  font-weight: 600;
}

.sk-Section-title {
  display: flex;
  gap: 2px;
  align-items: center;
  width: 100%;
  height: 28px;
  padding: 0 12px 0 6px;
  border: 0;
  border-radius: 0;
  background: none;
  color: inherit;
  font: inherit;
  font-size: var(--jp-ui-font-size0);
  font-weight: 600;
  text-transform: uppercase;
  cursor: pointer;
}

.sk-Section-title:hover {
  background: var(--jp-layout-color2);
}

.sk-Panel .sk-Section-title:focus-visible {
  outline-offset: -2px;
}

.sk-Section-title .sk-count {
  margin-left: auto;
}

.sk-Section-body {
  display: flow-root;
  padding-bottom: 6px;
}

.sk-Bar {
  display: flex;
  gap: 4px;
  padding: 2px 12px 4px;
}

.sk-Bar .jp-HTMLSelect {
  display: flex;
  flex: 1;
  margin: 0;
}

.sk-Bar .jp-HTMLSelect.jp-DefaultStyle select {
  width: 100%;
  height: 24px;
  margin: 0;
  border: var(--jp-border-width) solid var(--jp-border-color1);
  border-radius: var(--jp-border-radius);
  padding-left: 6px;
}

.sk-Trail {
  display: flex;
  flex-wrap: wrap;
  align-items: center;
  padding: 0 12px 2px;
  overflow-wrap: anywhere;
}

.sk-Trail .sk-Action {
  align-items: center;
  color: var(--jp-content-link-color);
}

.sk-Trail button.jp-Button.sk-Button {
  font-size: inherit;
}

.sk-Trail .sk-Action::after {
  padding: 0 4px;
  color: var(--jp-ui-font-color2);
  content: '/';
}

.sk-Panel pre.sk-Log {
  max-height: 200px;
  margin: 2px 4px 4px 0;
  padding: 4px 6px;
  overflow: auto;
  border: var(--jp-border-width) solid var(--jp-border-color2);
  background: var(--jp-cell-editor-background);
  font-size: 11px;
  overflow-wrap: anywhere;
  white-space: pre-wrap;
}

.sk-Log:empty::before {
  color: var(--jp-ui-font-color2);
  content: 'No output';
}
`,""]),r.d(e,{},{A:i})},31(o,e,r){var t=r(29),n=r.n(t),a=r(30),i=(r.n(a))()(n());i.push([o.id,`/* Every colour is a theme's variable. */

.sk-icon,
.sk-icon svg {
  display: block;
  flex: none;
  width: 16px;
  height: 16px;
}

.sk-Action {
  display: inline-flex;
  flex: none;
  max-width: 100%;
}

button.jp-Button.sk-Button {
  display: inline-flex;
  gap: 4px;
  align-items: center;
  justify-content: center;
  box-sizing: border-box;
  min-width: 0;
  min-height: 24px;
  padding: 0 8px;
  border: var(--jp-border-width) solid transparent;
  border-radius: var(--jp-border-radius);
  background: none;
  color: var(--jp-ui-font-color1);
  font: inherit;
  font-size: var(--jp-ui-font-size1);
  cursor: pointer;
}

button.jp-Button.sk-mod-plain {
  border-color: var(--jp-border-color1);
  background: var(--jp-layout-color1);
}

button.jp-Button.sk-mod-icon {
  width: 24px;
  padding: 0;
}

button.jp-Button.sk-mod-plain:hover,
button.jp-Button.sk-mod-icon:hover {
  background: var(--jp-layout-color2);
}

button.jp-Button.sk-mod-accent {
  background: var(--jp-accept-color-normal, var(--jp-brand-color1));
  color: #fff;
}

button.jp-Button.sk-mod-accent:hover {
  background: var(--jp-accept-color-hover, var(--jp-brand-color0));
}

button.jp-Button.sk-mod-link {
  gap: 0;
  min-height: 20px;
  padding: 0;
  border: 0;
  color: inherit;
  text-align: start;
}

button.jp-Button.sk-mod-link .sk-icon {
  margin-left: -4px;
}

button.jp-Button.sk-mod-link:hover,
a.sk-Link:hover {
  color: var(--jp-content-link-color);
  text-decoration: underline;
}

button.jp-Button.sk-Button[aria-disabled='true'] {
  opacity: 0.6;
  cursor: default;
}

button.jp-Button.sk-Button[aria-busy='true'] {
  cursor: progress;
}

a.sk-Link {
  display: inline-flex;
  gap: 4px;
  align-items: center;
  color: var(--jp-content-link-color);
}

.sk-Link .sk-icon,
.sk-Link .sk-icon svg {
  width: 12px;
  height: 12px;
}

:is(.sk-Panel, .sk-Review-body, .sk-Preview, .sk-BadgeItem) :focus-visible,
button.jp-Button.sk-Button:focus-visible {
  outline: 2px solid var(--jp-brand-color1);
  outline-offset: -1px;
}

button.jp-Button.sk-Button.sk-mod-accent:focus-visible {
  outline-offset: 1px;
}

.sk-Buttons {
  display: flex;
  flex-wrap: wrap;
  gap: 4px;
  padding: 4px 12px;
}

.sk-Buttons:empty {
  display: none;
}

.sk-count {
  min-width: 8px;
  padding: 0 4px;
  border-radius: 8px;
  background: var(--jp-layout-color2);
  color: var(--jp-ui-font-color1);
  font-size: var(--jp-ui-font-size0);
  font-weight: 600;
  line-height: 16px;
  letter-spacing: 0;
  text-align: center;
}

.sk-count.sk-mod-urgent {
  background: var(--jp-warn-color2);
  color: #000;
}

.sk-Tag {
  --sk-tone: var(--jp-ui-font-color2);

  flex: none;
  padding: 0 6px;
  border-radius: 8px;
  background: color-mix(in srgb, var(--sk-tone) 16%, transparent);
  color: color-mix(in srgb, var(--sk-tone) 55%, var(--jp-ui-font-color0));
  font-size: var(--jp-ui-font-size0);
  line-height: 16px;
}

.sk-Tag[data-tone='good'] {
  --sk-tone: var(--jp-success-color1);
}

.sk-Tag[data-tone='warn'] {
  --sk-tone: var(--jp-warn-color1);
}

.sk-Tag[data-tone='bad'] {
  --sk-tone: var(--jp-error-color1);
}

.sk-List {
  margin: 0;
  padding: 0;
  list-style: none;
}

.sk-Scroller {
  max-height: 280px;
  overflow-y: auto;
}

.sk-Row {
  padding: 1px 8px 1px 12px;

  /* Stacked accents must not spill over the next row. */
  overflow: hidden;
}

.sk-Row .sk-Row {
  padding: 0;
}

.sk-Row .sk-Buttons {
  padding: 3px 0 6px 2px;
  margin-left: -2px;
}

.sk-Row[aria-current='true'] {
  background: color-mix(in srgb, var(--jp-brand-color1) 12%, transparent);
  box-shadow: inset 2px 0 var(--jp-brand-color1);
}

.sk-Row-line {
  display: flex;
  gap: 6px;
  align-items: center;
  min-height: 24px;
}

.sk-Row-text {
  flex: 1;
  min-width: 0;
  padding: 2px 0;
}

/* A name is never cut short: its end may be what matters. */
.sk-Row-name {
  display: flex;
  overflow-wrap: anywhere;
  unicode-bidi: isolate;
}

.sk-Row-name strong {
  font-weight: 600;
}

.sk-Row-name s {
  color: var(--jp-ui-font-color2);
}

.sk-Row-detail,
.sk-Row-aside,
.sk-Row-more {
  color: var(--jp-ui-font-color2);
  font-size: calc(var(--jp-ui-font-size1) - 1px);
}

.sk-Row-detail {
  display: -webkit-box;
  overflow: hidden;
  overflow-wrap: anywhere;
  -webkit-box-orient: vertical;
  -webkit-line-clamp: 2;
}

.sk-Row-aside {
  display: flex;
  flex: none;
  gap: 4px;
}

.sk-Row-aside:last-child {
  margin-right: 4px;
}

.sk-Row-more {
  padding-bottom: 2px;
  overflow-wrap: anywhere;
}

.sk-Note,
.sk-Problem {
  margin: 4px 12px;
  color: var(--jp-ui-font-color2);
  font-size: calc(var(--jp-ui-font-size1) - 1px);
  line-height: 1.4;
  overflow-wrap: anywhere;
}

:is(.sk-Note, .sk-Problem, .sk-Lines) code {
  color: inherit;
  font-size: 0.95em;
}

.sk-Problem {
  padding: 4px 8px;
  border-left: 2px solid var(--jp-error-color1);
  background: color-mix(in srgb, var(--jp-error-color1) 10%, transparent);
  color: var(--jp-ui-font-color1);
  white-space: pre-line;
}

.sk-Entry {
  margin: 0;
  padding: 4px 12px;
}

.sk-Row .sk-Entry {
  padding: 0 4px 6px 0;
}

.sk-Entry-line {
  display: flex;
  gap: 4px;
}

.sk-Entry-line input {
  flex: 1;
  box-sizing: border-box;
  min-width: 0;
  height: 24px;
  padding: 0 6px;
  border: var(--jp-border-width) solid var(--jp-border-color1);
  border-radius: var(--jp-border-radius);
  background: var(--jp-input-active-background);
  color: var(--jp-ui-font-color0);
  font: inherit;
}

.sk-Entry-line input::placeholder {
  color: var(--jp-ui-font-color2);
  opacity: 0.8;
}

.sk-Entry-line input[aria-invalid='true'] {
  border-color: var(--jp-error-color1);
}

.sk-Entry-line button.jp-Button.sk-Button {
  flex: none;
  min-width: 52px;
}

.sk-Entry label {
  display: inline-flex;
  gap: 4px;
  align-items: center;
  margin: 4px 12px 0 0;
  color: var(--jp-ui-font-color2);
  font-size: calc(var(--jp-ui-font-size1) - 1px);
}

.sk-Entry label input {
  margin: 0;
  accent-color: var(--jp-brand-color1);
}

.sk-Entry .sk-Problem {
  margin: 4px 0 0;
}

[data-jp-theme-light='false'] :is(.sk-Panel, .sk-Review) {
  color-scheme: dark;
}
`,""]),r.d(e,{},{A:i})},33(o,e,r){var t=r(29),n=r.n(t),a=r(30),i=(r.n(a))()(n());i.push([o.id,`.sk-Review .jp-Dialog-content {
  width: min(900px, 92vw);
  max-width: 96vw;
  max-height: 88vh;
}

.sk-Review-body {
  display: flex;
  flex: 1;
  flex-direction: column;
  gap: 8px;
  min-height: 0;
}

.sk-Review-body .sk-Scroller {
  flex: none;
  max-height: 20vh;
}

.sk-Review.sk-mod-list .jp-Dialog-content {
  width: min(680px, 92vw);
}

.sk-Review.sk-mod-list .sk-Scroller {
  max-height: 50vh;
}

.sk-Review-body > p {
  margin: 0;
  overflow-wrap: anywhere;
}

.sk-Review-body .sk-Row {
  padding-inline: 0;
}

.sk-Review-body .sk-Problem {
  margin: 0;
}

.sk-Review pre.sk-Patch {
  flex: 1 1 auto;
  min-height: 0;
  margin: 0;
  overflow: auto;
  border: var(--jp-border-width) solid var(--jp-border-color2);
  font-size: var(--jp-code-font-size);

  /* So that nothing can hide far to the right. */
  overflow-wrap: anywhere;
  white-space: break-spaces;
}

.sk-Review pre.sk-Patch:focus-visible {
  outline-width: 1px;
}

.sk-Patch:empty {
  display: none;
}

.sk-Patch > div {
  padding: 0 8px;
}

.sk-Patch > [data-kind='file'] {
  padding: 4px 8px;
  background: var(--jp-layout-color2);
  font-weight: 600;
}

.sk-Patch > [data-kind='hunk'] {
  color: var(--jp-ui-font-color2);
}

.sk-Patch > [data-kind='added'] {
  background: color-mix(in srgb, var(--jp-success-color1) 20%, transparent);
}

.sk-Patch > [data-kind='deleted'] {
  background: color-mix(in srgb, var(--jp-error-color1) 18%, transparent);
}

.sk-Lines {
  max-width: 44em;
  overflow-wrap: anywhere;
  white-space: pre-line;
}

.sk-Lines :is(p, ul) {
  margin: 0 0 8px;
}

.sk-Lines ul {
  padding-left: 20px;
}

.sk-Lines h4 {
  margin: 0 0 2px;
  font: inherit;
  font-weight: 600;
}

.sk-Confirm .jp-Dialog-content {
  max-width: min(720px, 92vw);
  max-height: 88vh;
}

/* Lab shows why a kernel did not start on one line, and cuts it off. */
.jp-Dialog-body > div > pre:first-child {
  overflow-wrap: anywhere;
  white-space: pre-wrap;
}

/* A notebook's path is never cut short. */
:is(.sk-Confirm, .sk-Review) .jp-Dialog-header {
  overflow-wrap: anywhere;
}
`,""]),r.d(e,{},{A:i})},30(o){o.exports=function(o){var e=[];return e.toString=function(){return this.map(function(e){var r="",t=void 0!==e[5];return e[4]&&(r+="@supports (".concat(e[4],") {")),e[2]&&(r+="@media ".concat(e[2]," {")),t&&(r+="@layer".concat(e[5].length>0?" ".concat(e[5]):""," {")),r+=o(e),t&&(r+="}"),e[2]&&(r+="}"),e[4]&&(r+="}"),r}).join("")},e.i=function(o,r,t,n,a){"string"==typeof o&&(o=[[null,o,void 0]]);var i={};if(t)for(var s=0;s<this.length;s++){var p=this[s][0];null!=p&&(i[p]=!0)}for(var l=0;l<o.length;l++){var d=[].concat(o[l]);t&&i[d[0]]||(void 0!==a&&(void 0===d[5]||(d[1]="@layer".concat(d[5].length>0?" ".concat(d[5]):""," {").concat(d[1],"}")),d[5]=a),r&&(d[2]&&(d[1]="@media ".concat(d[2]," {").concat(d[1],"}")),d[2]=r),n&&(d[4]?(d[1]="@supports (".concat(d[4],") {").concat(d[1],"}"),d[4]=n):d[4]="".concat(n)),e.push(d))}},e}},29(o){o.exports=function(o){return o[1]}},21(o,e,r){r.r(e);var t=r(22),n=r.n(t),a=r(23),i=r.n(a),s=r(24),p=r.n(s),l=r(25),d=r.n(l),c=r(26),u=r.n(c),k=r(27),f=r.n(k),v=r(28),h={};h.styleTagTransform=f(),h.setAttributes=d(),h.insert=p().bind(null,"head"),h.domAPI=i(),h.insertStyleElement=u(),n()(v.A,h);let g=v.A&&v.A.locals?v.A.locals:void 0;r.d(e,{},{default:g})},22(o){var e=[];function r(o){for(var r=-1,t=0;t<e.length;t++)if(e[t].identifier===o){r=t;break}return r}function t(o,t){for(var n={},a=[],i=0;i<o.length;i++){var s=o[i],p=t.base?s[0]+t.base:s[0],l=n[p]||0,d="".concat(p," ").concat(l);n[p]=l+1;var c=r(d),u={css:s[1],media:s[2],sourceMap:s[3],supports:s[4],layer:s[5]};if(-1!==c)e[c].references++,e[c].updater(u);else{var k=function(o,e){var r=e.domAPI(e);return r.update(o),function(e){e?(e.css!==o.css||e.media!==o.media||e.sourceMap!==o.sourceMap||e.supports!==o.supports||e.layer!==o.layer)&&r.update(o=e):r.remove()}}(u,t);t.byIndex=i,e.splice(i,0,{identifier:d,updater:k,references:1})}a.push(d)}return a}o.exports=function(o,n){var a=t(o=o||[],n=n||{});return function(o){o=o||[];for(var i=0;i<a.length;i++){var s=r(a[i]);e[s].references--}for(var p=t(o,n),l=0;l<a.length;l++){var d=r(a[l]);0===e[d].references&&(e[d].updater(),e.splice(d,1))}a=p}}},24(o){var e={};o.exports=function(o,r){var t=function(o){if(void 0===e[o]){var r=document.querySelector(o);if(window.HTMLIFrameElement&&r instanceof window.HTMLIFrameElement)try{r=r.contentDocument.head}catch(o){r=null}e[o]=r}return e[o]}(o);if(!t)throw Error("Couldn't find a style target. This probably means that the value for the 'insert' parameter is invalid.");t.appendChild(r)}},26(o){o.exports=function(o){var e=document.createElement("style");return o.setAttributes(e,o.attributes),o.insert(e,o.options),e}},25(o,e,r){o.exports=function(o){var e=r.nc;e&&o.setAttribute("nonce",e)}},23(o){o.exports=function(o){if("u"<typeof document)return{update:function(){},remove:function(){}};var e=o.insertStyleElement(o);return{update:function(r){var t,n,a;t="",r.supports&&(t+="@supports (".concat(r.supports,") {")),r.media&&(t+="@media ".concat(r.media," {")),(n=void 0!==r.layer)&&(t+="@layer".concat(r.layer.length>0?" ".concat(r.layer):""," {")),t+=r.css,n&&(t+="}"),r.media&&(t+="}"),r.supports&&(t+="}"),(a=r.sourceMap)&&"u">typeof btoa&&(t+="\n/*# sourceMappingURL=data:application/json;base64,".concat(btoa(unescape(encodeURIComponent(JSON.stringify(a))))," */")),o.styleTagTransform(t,e,o.options)},remove:function(){var o;null===(o=e).parentNode||o.parentNode.removeChild(o)}}}},27(o){o.exports=function(o,e){if(e.styleSheet)e.styleSheet.cssText=o;else{for(;e.firstChild;)e.removeChild(e.firstChild);e.appendChild(document.createTextNode(o))}}}}]);