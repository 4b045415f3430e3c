// What is written for each `format`: its usual spellings, which every validator takes.

const LEAP_YEAR = "\\d\\d(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00";
const DAY = "(?:0[1-9]|1[0-2])-(?:0[1-9]|1\\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31";
const DATE = `(?:\\d{4}-(?:${DAY})|(?:${LEAP_YEAR})-02-29)`;
const CLOCK = "(?:[01]\\d|2[0-3]):[0-5]\\d";
const TIME = `${CLOCK}:[0-5]\\d(?:\\.\\d{1,9})?(?:Z|[+-]${CLOCK})`;
const HOURS = "T(?:\\d+H(?:\\d+M(?:\\d+S)?)?|\\d+M(?:\\d+S)?|\\d+S)";
const LABEL = "[a-zA-Z\\d]+(?:-+[a-zA-Z\\d]+)*";
const HOST = `${LABEL}(?:\\.${LABEL})*`;
const OCTET = "(?:25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)";
const HEX = "[\\da-fA-F]";
const groups = (least: number, most: number): string =>
  most < 1 ? "" : `(?:${HEX}{1,4}(?::${HEX}{1,4}){${Math.max(0, least - 1)},${most - 1}})${least > 0 ? "" : "?"}`;
const SHORT_IPV6 = Array.from({ length: 8 }, (_, before) => `${groups(before, before)}::${groups(0, 7 - before)}`);
const IPV6 = [groups(8, 8), ...SHORT_IPV6].join("|");
const URI_CHARACTER = `(?:[\\w.~!$&'()*+,;=:@-]|%${HEX}{2})`;
const URI_TAIL = `(?:\\?(?:${URI_CHARACTER}|[/?])*)?(?:#(?:${URI_CHARACTER}|[/?])*)?`;
const PATH = `(?:/${URI_CHARACTER}*)*`;
const USER = `(?:[\\w.~!$&'()*+,;=:-]|%${HEX}{2})+@`;
const AUTHORITY = `(?:${USER})?(?:[\\w.~-]+|\\[(?:${IPV6})\\])(?::\\d{1,5})?`;
const URI = `[a-z][a-z\\d+.-]*:(?://${AUTHORITY}${PATH}|///${URI_CHARACTER}+${PATH}|${URI_CHARACTER}+${PATH})${URI_TAIL}`;
const ATOM = "[\\w'+%-]+";

const FORMATS = new Map(
  Object.entries({
    date: DATE,
    time: TIME,
    "date-time": `${DATE}T${TIME}`,
    duration: `P(?:\\d+W|(?:\\d+Y(?:\\d+M(?:\\d+D)?)?|\\d+M(?:\\d+D)?|\\d+D)(?:${HOURS})?|${HOURS})`,
    email: `${ATOM}(?:\\.${ATOM})*@${LABEL}\\.${HOST}`,
    hostname: HOST,
    ipv4: `${OCTET}(?:\\.${OCTET}){3}`,
    ipv6: IPV6,
    uri: URI,
    "uri-reference": `${URI}|(?:(?:/${URI_CHARACTER}+|[\\w.~-]+)${PATH}|/)?${URI_TAIL}`,
    uuid: `${HEX}{8}(?:-${HEX}{4}){3}-${HEX}{12}`,
    "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
  }),
);

export function patternOfFormat(format: string): string | undefined {
  // Pydantic names a UUID's version.
  const pattern = FORMATS.get(format.replace(/^uuid\d$/, "uuid"));
  return pattern && `^(?:${pattern})$`;
}
