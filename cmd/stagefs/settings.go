package main

import (
	"bytes"
	"log/slog"

	"github.com/urfave/cli/v2"

	"stagefs/daemon"
	"stagefs/internal/config"
	"stagefs/internal/keeper"
)

const settingsName = "config"

// settings reads the daemon's file, and leaves its last good text with the
// keeper: a mistake in it must not turn the next crash into a lost mount.
type settings struct {
	c      *cli.Context
	keeper *keeper.Client
	text   []byte // of the last file that was read
}

func (s *settings) read() (config.Config, error) {
	return daemonConfig(s.c, func(path string) (_ config.Config, err error) {
		if s.text, err = config.Read(path); err != nil {
			return config.Config{}, err
		}
		return config.Parse(path, s.text)
	})
}

func (s *settings) reload() (config.Config, error) {
	cfg, err := s.read()
	if err == nil {
		err = daemon.Check(cfg)
	}
	return cfg, err
}

// start returns the settings. If they are a predecessor's, refused is what is wrong with the file.
func (s *settings) start() (cfg config.Config, refused, err error) {
	cfg, err = s.read()
	good, ok := s.keeper.TakeText(settingsName)
	if !ok || err == nil && bytes.Equal(good, s.text) {
		return cfg, nil, err
	} else if err == nil {
		err = daemon.Check(cfg)
	}
	if err == nil {
		return cfg, nil, nil
	}
	old, unusable := daemonConfig(s.c, func(path string) (config.Config, error) { return config.Parse(path, good) })
	if unusable != nil {
		return cfg, nil, err
	}
	s.text = good
	return old, err, nil
}

func (s *settings) keep(log *slog.Logger) {
	if err := s.keeper.StoreText(settingsName, s.text); err != nil {
		log.Warn("a successor will not have this configuration to fall back on", "error", err)
	}
}
