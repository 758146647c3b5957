const GIB = 2 ** 30;

/** As the command line writes it. */
export function size(bytes) {
  const magnitude = Math.abs(bytes);
  if (magnitude >= GIB) return `${Number((bytes / GIB).toFixed(magnitude >= 10 * GIB ? 1 : 2))} GiB`;
  if (magnitude >= 2 ** 20) return `${Math.round(bytes / 2 ** 20)} MiB`;
  return magnitude >= 1024 ? `${Math.round(bytes / 1024)} KiB` : `${bytes} B`;
}

export const count = (number) => Math.round(number).toLocaleString("en-US");

export const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 }).format;

/** The gateway gives 0 or less for what it does not know. */
export const known = (number, format = count) => (number > 0 ? format(number) : "–");

export const rate = (number) => known(number, (value) => (value < 100 ? value.toFixed(1) : count(value)));

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 90) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${Number((seconds / 3600).toFixed(1))} h`;
}

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function moment(date) {
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], isToday ? { timeStyle: "medium" } : { dateStyle: "medium", timeStyle: "short" });
}
