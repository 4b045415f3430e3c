import { type Expression, invalidGrammar, parseGbnf, type TokenOf } from "./gbnf-parser";
import { printRules, Rule, repeat, type Term } from "./rules";

/** Of one flattened loop, and of all in a grammar. */
const MOST_FLATTENED = { loop: 400, grammar: 10_000 };
const END = new Rule([[]]);

/** The lines of a GBNF grammar, as the matcher reads them. `given` has rules that the text only names. */
export function compileGbnf(
  source: string,
  tokenOf: TokenOf,
  given: ReadonlyMap<string, Rule> = new Map(),
): Iterable<string> {
  return printRules(new GbnfRules(parseGbnf(source, tokenOf), given).root);
}

class GbnfRules {
  readonly root: Rule;
  readonly #named: Map<string, Rule>;
  #flattened = 0;

  constructor(
    private readonly expressions: Map<string, Expression>,
    given: ReadonlyMap<string, Rule>,
  ) {
    this.#named = new Map([...given, ...Array.from(expressions.keys(), (name) => [name, new Rule()] as const)]);
    for (const [name, expression] of expressions)
      this.#ruleNamed(name).alternatives = this.#ruleOf(expression).alternatives;
    this.root = this.#ruleNamed("root");
  }

  #ruleNamed(name: string): Rule {
    const rule = this.#named.get(name);
    if (!rule) throw invalidGrammar(`the rule ${name} is not defined`);
    return rule;
  }

  #termOf(expression: Expression): Term {
    return expression.kind === "terminal" ? expression.text : this.#ruleOf(expression);
  }

  #ruleOf(expression: Expression): Rule {
    if (expression.kind === "terminal") return new Rule([[expression.text]]);
    if (expression.kind === "rule") return this.#ruleNamed(expression.name);
    if (expression.kind === "choice")
      return new Rule(expression.alternatives.map((sequence) => sequence.map((each) => this.#termOf(each))));
    if (expression.most === Infinity && this.#canFlatten(expression))
      return withoutDetours(this.#flat(expression, END));
    return repeat(this.#ruleOf(expression.repeated), expression.least, expression.most);
  }

  /** Whether it is small with its rules written out in place, which a recursive one never is. */
  #canFlatten(loop: Expression): boolean {
    let size = 0;
    const pending: [Expression | undefined, copies: number][] = [[loop, 1]];
    for (const [each, copies] of pending) {
      size += copies;
      if (!each || size > MOST_FLATTENED.loop) return false;
      if (each.kind === "rule") pending.push([this.expressions.get(each.name), copies]);
      if (each.kind === "choice")
        for (const part of each.alternatives.flat().slice(0, MOST_FLATTENED.loop)) pending.push([part, copies]);
      if (each.kind === "repeat")
        pending.push([each.repeated, copies * (each.most === Infinity ? each.least + 1 : each.most) || 1]);
    }
    this.#flattened += size;
    return this.#flattened <= MOST_FLATTENED.grammar;
  }

  /**
   * A parser remembers each way to split a text between nested loops, as in `([a-z]+ " "?)+`, which takes cubic time.
   * Rules that end by naming what comes next leave it nothing to remember.
   */
  #flat(expression: Expression | undefined, then: Rule): Rule {
    if (expression === undefined) return then;
    if (expression.kind === "terminal") return new Rule([[expression.text, then]]);
    if (expression.kind === "rule") return this.#flat(this.expressions.get(expression.name), then);
    if (expression.kind === "choice")
      return new Rule(
        expression.alternatives.map((sequence) => [sequence.reduceRight((rest, each) => this.#flat(each, rest), then)]),
      );
    const { repeated, least, most } = expression;
    let rest = most === Infinity ? new Rule() : then;
    if (most === Infinity) rest.alternatives = [[then], [this.#flat(repeated, rest)]];
    for (let count = least; count < most && most < Infinity; count++)
      rest = new Rule([[then], [this.#flat(repeated, rest)]]);
    for (let count = 0; count < least; count++) rest = this.#flat(repeated, rest);
    return rest;
  }
}

/** XGrammar forgets a rule that ends by naming the next only if it has taken a character first. So each one here does. */
function withoutDetours(start: Rule): Rule {
  const direct = new Map([[start, new Rule()]]);
  const directOf = (rule: Rule): Rule => direct.get(rule) ?? direct.set(rule, new Rule()).get(rule) ?? rule;
  // Both loops also visit what they add.
  for (const [rule, replacement] of direct) {
    const [reached, steps] = [new Set([rule]), [] as Term[][]];
    for (const each of reached)
      for (const [first, next] of each.alternatives) {
        if (first instanceof Rule) reached.add(first);
        else steps.push(first && next instanceof Rule ? [first, directOf(next)] : []);
      }
    replacement.alternatives = steps;
  }
  return directOf(start);
}
