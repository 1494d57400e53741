package main

import (
	"slices"
	"time"

	"github.com/urfave/cli/v2"

	"stagefs/daemon"
	"stagefs/internal/api"
	"stagefs/internal/config"
	"stagefs/internal/doctor"
	"stagefs/internal/fault"
)

func doctorCommand() *cli.Command {
	return &cli.Command{
		Name:  "doctor",
		Usage: "check FUSE, io_uring, passthrough, the cache disk, the sources, the daemon, its pool and the node's setup",
		Description: `Each finding comes with its fix. Exits 1 if a check fails; warnings leave it 0.

Examples:
  stagefs doctor
  stagefs doctor --json | jq '.findings[] | select(.level != "ok")'`,
		Flags:  clientFlags(configFlag(), preset("timeout", "3s", "give each check `DURATION`")),
		Action: runDoctor,
	}
}

type diagnosis struct {
	OK       bool             `json:"ok"`
	Findings []doctor.Finding `json:"findings"`
}

func probeKernel() doctor.Kernel {
	f := daemon.Probe()
	return doctor.Kernel{FUSE: f.FUSE, Uring: f.Uring, Passthrough: f.Passthrough, Resend: f.Resend}
}

// patient describes the node. The default file counts only when no socket points at some other daemon.
func patient(c *cli.Context, patience time.Duration) doctor.Node {
	named := c.String("socket") != ""
	n := doctor.Node{Version: buildVersion(), Probe: probeKernel, Patience: patience, WantDaemon: named}
	if c.IsSet("config") || !named && exists(config.DefaultFile) {
		cfg, err := loadConfig(c, true, config.Load)
		if err == nil {
			err = cfg.Validate()
		}
		n.ConfigErr, n.WantDaemon = err, true
		if err == nil {
			n.Config = &cfg
		}
	}
	if n.Config != nil && c.IsSet("config") && !named {
		n.Client = api.NewClient(n.Config.Socket)
	} else {
		n.Client = connect(c)
	}
	return n
}

func runDoctor(c *cli.Context) error {
	err := expectArgs(c, 0, 0)
	patience := parsed(c, "timeout", someTime, &err)
	if err != nil {
		return err
	}
	d := diagnosis{Findings: doctor.Examine(c.Context, patient(c, patience))}
	d.OK = !slices.ContainsFunc(d.Findings, func(f doctor.Finding) bool { return f.Level == doctor.Fail })
	err = report(c, d, func(p *page) {
		var rows [][]string
		for _, f := range d.Findings {
			rows = append(rows, []string{string(f.Level), f.Check, harmless(f.Detail)})
			if f.Fix != "" {
				rows = append(rows, []string{"", "", "fix: " + f.Fix})
			}
		}
		p.table(rows)
	})
	if err == nil && !d.OK {
		return exitStatus(fault.Other)
	}
	return err
}
