package main

import (
	"strings"

	"github.com/urfave/cli/v2"

	"stagefs/internal/fault"
)

func completionCommand() *cli.Command {
	return &cli.Command{
		Name:      "completion",
		Usage:     "print the completion script for a shell",
		ArgsUsage: "bash|zsh",
		Hidden:    true,
		Action: func(c *cli.Context) error {
			if err := expectArgs(c, 1, 1); err != nil {
				return err
			}
			p, err := completion(c.App, c.Args().First())
			if err != nil {
				return err
			}
			return p.print()
		},
	}
}

// completion writes out the commands and flags, so that a press of Tab runs nothing and never waits for a NAS.
// Both shells share the function's body, which leaves the candidates in $offer.
func completion(app *cli.App, shell string) (*page, error) {
	var p page
	var end string
	switch shell {
	case "bash":
		p.line("_stagefs() {\n\tlocal cur=${COMP_WORDS[COMP_CWORD]} typed=(\"${COMP_WORDS[@]:1:COMP_CWORD-1}\")")
		end = "\tmapfile -t COMPREPLY < <(compgen -W \"$offer\" -- \"$cur\")\n}\ncomplete -o default -F _stagefs stagefs"
	case "zsh":
		p.line("#compdef stagefs\n_stagefs() {\n\tlocal cur=${words[CURRENT]}\n\tlocal -a typed\n\ttyped=(\"${(@)words[2,CURRENT-1]}\")")
		end = "\tif [[ -n $offer ]]; then compadd -- ${=offer}; else _files; fi\n}\n" +
			"if [[ ${funcstack[1]} == _stagefs ]]; then _stagefs \"$@\"; else compdef _stagefs stagefs; fi"
	default:
		return nil, fault.Usage.Errorf("no completion for %q: the shells are bash and zsh", shell)
	}
	var names []string
	var cases page
	offer := func(name string, subcommands []*cli.Command, flags []cli.Flag) {
		var words, long []string
		for _, sub := range subcommands {
			if !sub.Hidden {
				words = append(words, sub.Name)
			}
		}
		for _, f := range flags {
			if f != cli.HelpFlag {
				long = append(long, "--"+f.Names()[0])
			}
		}
		cases.line("\t%q) offer=%q flags=%q ;;", "stagefs"+name, strings.Join(words, " "), strings.Join(append(long, "--help"), " "))
	}
	offer("", app.Commands, app.Flags)
	eachCommand(app.Commands, " ", func(name string, c *cli.Command) {
		names = append(names, `"stagefs`+name+`"`)
		offer(name, c.Subcommands, c.Flags)
	})
	p.line("\tlocal at=stagefs word offer flags\n\tfor word in \"${typed[@]}\"; do")
	p.line("\t\t[[ $word == -- ]] && at=")
	p.line("\t\tcase \"$at $word\" in %s) at=\"$at $word\" ;; esac\n\tdone", strings.Join(names, "|"))
	p.line("\tcase $at in\n%s\tesac", cases.String())
	p.line("\t[[ $cur == -* ]] && offer=$flags\n%s", end)
	return &p, nil
}
