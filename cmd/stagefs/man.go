package main

import (
	"strings"

	"github.com/urfave/cli/v2"
)

func manCommand() *cli.Command {
	return &cli.Command{
		Name:   "man",
		Usage:  "print the manual page, in roff",
		Hidden: true,
		Action: func(c *cli.Context) error {
			if err := expectArgs(c, 0, 0); err != nil {
				return err
			}
			return manual(c.App).print()
		},
	}
}

// manual is written here because urfave/cli's own page leaves out the descriptions and their examples.
func manual(app *cli.App) *page {
	var p page
	p.line(`.TH STAGEFS 1 "" "stagefs %s" "User Commands"`, roff(app.Version))
	p.line(".SH NAME\nstagefs \\- %s", roff(app.Usage))
	p.line(".SH SYNOPSIS\n.B stagefs\n.I COMMAND\n.RI [ FLAGS ]\n.RI [ ARGUMENTS ]")
	p.line(".SH DESCRIPTION")
	paragraphs(&p, app.Description)
	p.line(".SH COMMANDS")
	eachCommand(app.Commands, "", func(name string, c *cli.Command) {
		p.line(`.SS "%s"`, roff(strings.TrimSpace("stagefs "+name+" "+c.ArgsUsage)))
		p.line("%s.", roff(strings.ToUpper(c.Usage[:1])+c.Usage[1:]))
		paragraphs(&p, c.Description)
		for _, f := range c.Flags {
			synopsis, usage, _ := strings.Cut(f.String(), "\t")
			p.line(".TP\n\\fB%s\\fR\n%s", roff(synopsis), roff(usage))
		}
	})
	p.line(".SH FILES\n.TP\n.I /etc/stagefs/stagefs.toml\nThe daemon's settings.")
	p.line(".TP\n.I /run/stagefs/stagefs.sock\nThe control socket of a daemon that root runs.")
	return &p
}

// eachCommand visits the visible commands, each with the words that name it.
func eachCommand(commands []*cli.Command, prefix string, visit func(name string, c *cli.Command)) {
	for _, c := range commands {
		if !c.Hidden {
			visit(prefix+c.Name, c)
			eachCommand(c.Subcommands, prefix+c.Name+" ", visit)
		}
	}
}

func paragraphs(p *page, description string) {
	for paragraph := range strings.SplitSeq(description, "\n\n") {
		if examples, ok := strings.CutPrefix(paragraph, "Examples:\n"); ok {
			p.line(".PP\n.nf\n%s\n.fi", roff(examples))
		} else if paragraph != "" {
			p.line(".PP\n%s", roff(paragraph))
		}
	}
}

var roffEscapes = strings.NewReplacer(`\`, `\e`, "-", `\-`, "'", `\(aq`, `"`, `\(dq`, "`", `\(ga`, "~", `\(ti`, "\n.", "\n\\&.")

func roff(s string) string { return roffEscapes.Replace("\n" + s)[1:] }
